-- Every batch uses one generic plan, which must not be a sequential scan chosen while
-- the table was small. A canceled wait for a synchronous standby is only a warning.
-- A commit must be flushed, even if the database's default is otherwise.
SELECT set_config('plan_cache_mode', 'force_generic_plan', {is_local}),
       set_config('enable_seqscan', 'off', {is_local}),
       set_config('lock_timeout', '100ms', {is_local}),
       set_config('client_min_messages', 'warning', {is_local}),
       CASE WHEN current_setting('synchronous_commit') IN ('off', 'on') THEN set_config('synchronous_commit', 'on', {is_local}) END
