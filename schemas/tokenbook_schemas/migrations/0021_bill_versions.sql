ALTER TABLE bill_import_lines
    ADD COLUMN IF NOT EXISTS currency LowCardinality(String) DEFAULT 'USD',
    ADD COLUMN IF NOT EXISTS original_cost Nullable(Decimal(38, 12)),
    ADD COLUMN IF NOT EXISTS is_correction Bool,
    ADD COLUMN IF NOT EXISTS billing_month Nullable(Date);

-- Append-only. A row states that an import covers the `hours` (a bit mask) of one day, for one `kind` of charge. An
-- import inserts all its claims last and in one block, which commits it. `sequence` and then `bill` order the imports.
CREATE TABLE IF NOT EXISTS bill_claims
(
    bill String,
    sequence UInt64,
    provider LowCardinality(String),
    account LowCardinality(String),
    feed LowCardinality(String),
    day Date,
    kind LowCardinality(String),
    hours UInt32,
    is_hourly Bool,
    provisional Bool,
    source String,
    imported_by String,
    imported_at DateTime64(9, 'UTC') DEFAULT now64(9)
)
ENGINE = MergeTree
ORDER BY (day, provider)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- Append-only. `action` is `import`, `remove` or `restore`, and `version` orders the rows of one bill. `effect` is JSON.
CREATE TABLE IF NOT EXISTS bill_operations
(
    bill String,
    version UInt32,
    action LowCardinality(String),
    actor String,
    reason String,
    effect String CODEC(ZSTD),
    at DateTime64(9, 'UTC') DEFAULT now64(9)
)
ENGINE = MergeTree
ORDER BY (bill, version)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- The claims of all imports. `bill_day_claims` has those of release 0.1.0, which covered whole days and every kind of
-- charge. A claim that was not current in that release has the sequence 0, so that the current ones supersede it.
CREATE OR REPLACE VIEW bill_claim_history AS
SELECT *, lowerUTF8(trimBoth(account)) AS account_key,
    bill IN (SELECT bill FROM bill_operations GROUP BY bill HAVING argMax(action, (version, action)) = 'remove') AS is_removed
FROM
(
    SELECT * FROM bill_claims
    UNION ALL
    SELECT bill, toUInt64(if((account = '') = (last_account = ''), toUnixTimestamp64Nano(imported_at), 0)) AS sequence,
        provider, account, feed, day, arrayJoin(['usage', 'fee', 'credit', 'tax']) AS kind, toUInt32(0xFFFFFF) AS hours,
        toBool((bill, provider, feed) IN (SELECT bill, provider, feed FROM bill_import_lines WHERE hour != 0)) AS is_hourly,
        provisional, source, imported_by, imported_at
    FROM
    (
        SELECT *, argMax(account, (imported_at, account)) OVER (PARTITION BY provider, feed, day) AS last_account
        FROM (SELECT * FROM bill_day_claims FINAL) WHERE bill != ''
    )
);

-- The hours of each claim that no later import supersedes, under the account's latest spelling. A later claim of the
-- same account supersedes its own hours, or the whole day of a bill with daily rows. A claim for all accounts and a
-- claim for one account would count a day twice, so the later one supersedes the whole day.
-- `resolve_claims` in claims.py applies the same rules for previews.
CREATE OR REPLACE VIEW bill_current_claims AS
SELECT bill, sequence, provider, spelling AS account, account_key, feed, day, kind, nonzero_hours AS hours, is_hourly,
    provisional, source, imported_by, imported_at
FROM
(
    SELECT * EXCEPT (account, hours), argMax(account, (sequence, bill)) OVER (PARTITION BY provider, account_key) AS spelling,
        groupBitOr(hours) OVER (PARTITION BY provider, feed, day, kind, account_key ORDER BY sequence DESC, bill DESC
            ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS later_hours,
        groupBitOr(if(account_key = '', 1, 2)) OVER (PARTITION BY provider, feed, day, kind ORDER BY sequence DESC, bill DESC
            ROWS UNBOUNDED PRECEDING) = 3 AS has_later_overlapping_account,
        if(has_later_overlapping_account OR (later_hours != 0 AND NOT is_hourly), 0, bitAnd(hours, bitNot(later_hours))) AS current_hours
    FROM bill_claim_history WHERE NOT is_removed
)
-- This is `WHERE current_hours != 0`. ClickHouse 26.3 fails to optimize a query that adds a filter to that one.
ARRAY JOIN arrayFilter(mask -> mask != 0, [current_hours]) AS nonzero_hours;

-- The days whose usage a bill covers.
CREATE OR REPLACE VIEW bill_days AS
SELECT provider, account, feed, day, max(provisional) AS provisional
FROM bill_current_claims WHERE kind = 'usage' GROUP BY provider, account, feed, day;

CREATE OR REPLACE VIEW bill_lines AS
SELECT bill, provider, current_account AS account, feed, day, hour, charge, model, token_class, tier, project, key, cost_usd,
    rounding_usd, tokens, requests, currency, original_cost, is_correction, billing_month
FROM
(
    SELECT *, lowerUTF8(trimBoth(account)) AS account_key,
        multiIf(is_correction, concat('correction ', formatDateTime(assumeNotNull(billing_month), '%Y-%m')),
            charge = 'usage' AND token_class = 'fee', 'fee', charge) AS kind
    FROM bill_import_lines
) AS l
INNER JOIN (SELECT bill, provider, account_key, feed, day, kind, account AS current_account, hours FROM bill_current_claims) AS c
USING (bill, provider, account_key, feed, day, kind)
WHERE bitTest(hours, hour);

-- `payer` has the spelling of the account's bills, so that it can be compared with them exactly.
CREATE OR REPLACE VIEW billed_hours AS
WITH (SELECT arraySort(g -> (g.2 = '', -toInt64(g.3)), groupArray((gateway, only_account, since, until, behind))) FROM gateways) AS routes,
    (
        SELECT CAST(groupArray((provider_account, spelling)), 'Map(String, String)') FROM
        (
            SELECT concat(provider, '/', account_key) AS provider_account, argMax(account, (sequence, bill)) AS spelling
            FROM bill_claim_history WHERE NOT is_removed AND account_key != '' GROUP BY provider_account
        )
    ) AS spellings,
    lower(trimBoth(provider)) AS called,
    arrayFirst(g -> g.1 = called AND (g.2 = '' OR g.2 = lowerUTF8(account)) AND g.3 <= hour AND hour < g.4, routes).5 AS routed,
    if(routed = '', called, routed) AS alias_name,
    transform(alias_name,
        ['bedrock', 'amazon', 'vertex', 'gemini', 'copilot', 'moonshot', 'together-ai', 'together_ai', 'voyage', 'xai'],
        ['aws', 'aws', 'google', 'google', 'github-copilot', 'moonshotai', 'together', 'together', 'voyageai', 'x-ai']) AS resolved_name,
    if((alias_name, toDate(hour)) IN (SELECT provider, day FROM bill_claim_history WHERE NOT is_removed), alias_name, resolved_name) AS name,
    if(account = '', '(none)', toString(account)) AS account_label,
    spellings[concat(name, '/', lowerUTF8(trimBoth(account_label)))] AS billed_spelling
SELECT *, toDate(hour) AS day, if(billed_spelling = '', account_label, billed_spelling) AS payer,
    if(name IN ('aws', 'azure', 'google') AND model = '' AND category != 'model', concat(name, ' (other)'), name) AS biller
FROM usage_hourly;

-- A day's bill for all accounts includes the fees and corrections that were imported for one account.
CREATE OR REPLACE VIEW reconciliation_gaps AS
SELECT CAST(d.provider, 'String') AS provider, CAST(d.account, 'String') AS account, d.day AS day,
    toDecimal128(i.usd, 12) AS invoiced_usd, toDecimal128(m.usd, 12) AS metered_usd, d.provisional AS provisional
FROM (SELECT * FROM bill_days WHERE feed = 'cost') AS d
LEFT JOIN
(
    SELECT provider, arrayJoin(arrayDistinct(['', account])) AS billed_to, day, sum(cost_usd) AS usd FROM bill_lines
    WHERE feed = 'cost' AND charge = 'usage' AND model != '(own key)' GROUP BY provider, billed_to, day
) AS i ON d.provider = i.provider AND d.account = i.billed_to AND d.day = i.day
LEFT JOIN
(
    SELECT biller, arrayJoin(['', payer]) AS billed_to, day, sum(billed_cost_usd) AS usd FROM billed_hours
    GROUP BY biller, billed_to, day
) AS m ON d.provider = m.biller AND d.account = m.billed_to AND d.day = m.day;
