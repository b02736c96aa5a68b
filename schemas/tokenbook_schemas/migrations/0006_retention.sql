-- Raw events before this hour expired under an earlier retention limit. A longer limit does not bring them back.
CREATE TABLE IF NOT EXISTS retention_floors
(kept_from DateTime('UTC'))
ENGINE = MergeTree
ORDER BY kept_from
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;
