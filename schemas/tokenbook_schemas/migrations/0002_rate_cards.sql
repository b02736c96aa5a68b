-- Copies of genai-prices' data. Here and in `rate_cards`, `id` is a hash of the content, so a row never changes.
CREATE TABLE IF NOT EXISTS list_prices
(id String, document String CODEC(ZSTD))
ENGINE = ReplacingMergeTree
ORDER BY id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, index_granularity = 1;

-- `own` is the user's card as JSON, which is what prices come from; `text` is the file as its author wrote it.
CREATE TABLE IF NOT EXISTS rate_cards
(id String, list_prices String, own String CODEC(ZSTD), text String CODEC(ZSTD))
ENGINE = ReplacingMergeTree
ORDER BY id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- Append-only, and the audit trail: which card covers which call times, who said so and why. A revision is inserted
-- with its number as the deduplication token, so of two writers that race for a number the table keeps one.
CREATE TABLE IF NOT EXISTS rate_timeline
(
    revision UInt32,
    kind LowCardinality(String),
    card String,
    start DateTime64(6, 'UTC'),
    end DateTime64(6, 'UTC'),
    actor String,
    reason String,
    recorded_at DateTime64(6, 'UTC'),
    previewed_change_usd Nullable(Decimal(38, 12)),
    claim String
)
ENGINE = MergeTree
ORDER BY revision
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, non_replicated_deduplication_window = 1000;

-- Stored events before `through` have the price that this revision gives them. It is done when that is its `end`.
CREATE TABLE IF NOT EXISTS rate_timeline_progress
(revision UInt32, through DateTime64(6, 'UTC'))
ENGINE = ReplacingMergeTree(through)
ORDER BY revision;
