-- Compares and swaps each of KEYS. ARGV[1] is the last byte index of the longest
-- value to return. ARGV[2] is 1 for claims, which a full server may reject. Three
-- arguments per key follow: the expected version, the new value, and its TTL in
-- milliseconds. A value starts with its 16-byte version. A value that is only a
-- version restarts the TTL of the record with that version.
--
-- The reply for each key is one of:
--   1                  the key was swapped, or its TTL was restarted
--   0                  there was no record whose TTL could be restarted
--   a string           the conflicting value
--   {version, length}  the conflicting value is too long to return
--   an error

-- A single key usually has the expected version. Its reply is then 1 instead of an
-- array, which saves a third of the script's time.
if #KEYS == 1 and #ARGV[4] > 16 and redis.pcall('GETRANGE', KEYS[1], '0', '15') == ARGV[3]
  and redis.pcall('SET', KEYS[1], ARGV[4], 'PX', ARGV[5]).ok then
  return 1
end

local replies, has_written = {}, false
for i, key in ipairs(KEYS) do
  local expected_version, value, ttl = ARGV[3 * i], ARGV[3 * i + 1], ARGV[3 * i + 2]
  local existing = read_prefix(key)
  local version = type(existing) == 'string' and string.sub(existing, 1, 16)
  if not version then
    replies[i] = existing
  elseif version ~= expected_version and version ~= '' and version ~= string.sub(value, 1, 16) then
    local length = get_length(key, existing)
    replies[i] = length == #existing and existing or { version, length }
  elseif #value == 16 then
    replies[i] = redis.call('PEXPIRE', key, ttl)
  else
    local set_reply = redis.pcall('SET', key, value, 'PX', ttl)
    local is_out_of_memory = set_reply.err and string.find(set_reply.err, 'OOM', 1, true)
    if is_out_of_memory and ARGV[2] ~= '1' then
      -- A full server accepts all of a script's writes after the first, and PEXPIRE
      -- needs no memory. The outcome of a claimed run is therefore never rejected.
      redis.call('PEXPIRE', key, ttl)
      set_reply = redis.pcall('SET', key, value, 'PX', ttl)
    end
    if not set_reply.err then
      replies[i] = 1
      has_written = true
    elseif has_written or is_out_of_memory then
      replies[i] = set_reply -- fail only this key, because the others can still be replayed
    else
      return set_reply -- a top-level READONLY error makes the client close the connection
    end
  end
end
return replies
