-- The grants of the processes that enforce budgets. Amounts are running totals of one lease, in 10^-9 dollars, and the
-- row with the highest `sequence` is current. `acknowledged` was in Kafka at `recorded_at`, so it is part of the ledger's
-- spend once `data_through` has passed that time. A row counts until `data_through` passes `expires_at`.
-- `scope_hash` covers the tenant, feature and user id, so the table holds no identifier.
CREATE TABLE IF NOT EXISTS budget_leases
(
    scope_hash UInt64,
    lease_id UInt64,
    sequence UInt64,
    granted UInt64,
    used UInt64,
    acknowledged UInt64,
    recorded_at DateTime64(6, 'UTC'),
    expires_at DateTime64(6, 'UTC')
)
ENGINE = MergeTree
PARTITION BY toDate(expires_at)
-- A query reads the last minute, for a few scopes.
ORDER BY (toStartOfMinute(expires_at), scope_hash)
TTL toDate(expires_at) + INTERVAL 3 DAY
SETTINGS ttl_only_drop_parts = 1, auto_statistics_types = '', index_granularity = 1024;
