-- Which past windows the alert rules still have to evaluate, as one JSON document. Each document is consistent by
-- itself, and the alert history prevents duplicates, so the last writer may win.
CREATE TABLE IF NOT EXISTS alert_catch_up
(at DateTime64(6, 'UTC') DEFAULT now64(6), body String CODEC(ZSTD))
ENGINE = ReplacingMergeTree(at)
ORDER BY tuple()
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;
