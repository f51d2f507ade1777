SET NAMES binary, -- otherwise the server scans each parameter as text
    autocommit = 1,
    innodb_lock_wait_timeout = 1,
    wait_timeout = 2147483 -- the maximum on Windows; it keeps spare connections open
