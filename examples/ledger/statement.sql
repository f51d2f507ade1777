SELECT (SELECT count(*) FROM ledger_orders WHERE customer = $1),
       (SELECT count(*) FROM ledger_entries JOIN ledger_orders ON id = order_id WHERE customer = $1),
       coalesce(sum(calls), 0)::bigint,
       coalesce(sum(cents), 0)::bigint
FROM ledger_bank_charges
WHERE customer = $1
