-- The lines of every import. They count only once `bill_day_claims` names their bill, so an import is all or nothing.
CREATE TABLE IF NOT EXISTS bill_import_lines
(
    bill String,
    provider LowCardinality(String),
    account LowCardinality(String),
    feed LowCardinality(String),
    day Date,
    hour UInt8,
    charge LowCardinality(String),
    model LowCardinality(String),
    token_class LowCardinality(String),
    tier LowCardinality(String),
    project LowCardinality(String),
    key LowCardinality(String),
    cost_usd Decimal(38, 12),
    rounding_usd Decimal(38, 12),
    tokens Nullable(Int64),
    requests Nullable(Int64)
)
ENGINE = MergeTree
ORDER BY (bill, day)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- Which bill speaks for a day: the latest claim. `feed` is `cost`, or the kind of token export. An empty `account`
-- stands for all of the provider's accounts, `(none)` for events without one, and an empty `bill` for a removal.
CREATE TABLE IF NOT EXISTS bill_day_claims
(
    provider LowCardinality(String),
    account LowCardinality(String),
    feed LowCardinality(String),
    day Date,
    bill String,
    source String,
    provisional Bool,
    imported_by String,
    imported_at DateTime64(9, 'UTC') DEFAULT now64(9)
)
ENGINE = ReplacingMergeTree(imported_at)
ORDER BY (provider, feed, day, account)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- A bill for all accounts and the bills of single accounts would count a day twice, so the kind imported last holds.
CREATE OR REPLACE VIEW bill_days AS
SELECT * EXCEPT last_account FROM
(
    SELECT *, argMax(account, (imported_at, account)) OVER (PARTITION BY provider, feed, day) AS last_account
    FROM (SELECT * FROM bill_day_claims FINAL) WHERE bill != ''
)
WHERE (account = '') = (last_account = '');

CREATE OR REPLACE VIEW bill_lines AS
SELECT * FROM bill_import_lines
WHERE (bill, day, provider, account, feed) IN (SELECT bill, day, provider, account, feed FROM bill_days);

-- The current card's aliases that give all of a provider's calls to another.
CREATE OR REPLACE VIEW gateways AS
SELECT JSONExtractString(entry, 'provider') AS gateway, JSONExtractString(entry, 'account') AS only_account,
    parseDateTime64BestEffortOrZero(JSONExtractString(entry, 'from')) AS since,
    ifNull(parseDateTime64BestEffortOrNull(JSONExtractString(entry, 'until')), toDateTime64('2200-01-01', 3)) AS until,
    JSONExtractString(entry, 'to_provider') AS behind
FROM rate_cards ARRAY JOIN JSONExtractArrayRaw(own, 'alias') AS entry
WHERE id IN (SELECT argMax(card, revision) FROM rate_timeline WHERE kind IN ('first', 'apply')) AND NOT JSONHas(entry, 'model');

-- The ledger with the name that bills use for who charged each call. A cloud's bill is read for its models alone, so
-- other spend that was recorded against a cloud is on no bill.
CREATE OR REPLACE VIEW billed_hours AS
WITH (SELECT arraySort(g -> (g.2 = '', -toInt64(g.3)), groupArray((gateway, only_account, since, until, behind))) FROM gateways) AS routes,
    lower(trimBoth(provider)) AS called,
    arrayFirst(g -> g.1 = called AND (g.2 = '' OR g.2 = lowerUTF8(account)) AND g.3 <= hour AND hour < g.4, routes).5 AS routed,
    transform(if(routed = '', called, routed), ['bedrock', 'amazon', 'vertex', 'gemini'], ['aws', 'aws', 'google', 'google']) AS name
SELECT *, toDate(hour) AS day, if(account = '', '(none)', toString(account)) AS payer,
    if(name IN ('aws', 'azure', 'google') AND model = '' AND category != 'model', concat(name, ' (other)'), name) AS biller
FROM usage_hourly;

CREATE OR REPLACE VIEW reconciliation_gaps AS
SELECT CAST(d.provider, 'String') AS provider, CAST(d.account, 'String') AS account, d.day AS day,
    toDecimal128(i.usd, 12) AS invoiced_usd, toDecimal128(m.usd, 12) AS metered_usd, d.provisional AS provisional
FROM (SELECT * FROM bill_days WHERE feed = 'cost') AS d
LEFT JOIN
(
    SELECT provider, account, day, sum(cost_usd) AS usd FROM bill_lines WHERE feed = 'cost' AND charge = 'usage' GROUP BY ALL
) AS i ON d.provider = i.provider AND d.account = i.account AND d.day = i.day
LEFT JOIN
(
    SELECT biller, arrayJoin(['', payer]) AS billed_to, day, sum(billed_cost_usd) AS usd FROM billed_hours
    GROUP BY biller, billed_to, day
) AS m ON d.provider = m.biller AND d.account = m.billed_to AND d.day = m.day;

-- Append-only. A month's statement is its earliest row, and its revenue is its latest. Each is one JSON document.
CREATE TABLE IF NOT EXISTS closed_months
(month Date, document String CODEC(ZSTD), actor String, at DateTime64(9, 'UTC') DEFAULT now64(9))
ENGINE = MergeTree
ORDER BY month
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS month_revenues
(month Date, document String CODEC(ZSTD), actor String, at DateTime64(9, 'UTC') DEFAULT now64(9))
ENGINE = MergeTree
ORDER BY month
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;
