-- A slice is 5 seconds of a minute, and its key is its index in the hour, 0 to 719. `skipMap` counts the writes to a
-- slice's minute that had no row in that slice. A bump that lists no slice therefore applies to all of them.
ALTER TABLE hour_bumps ADD COLUMN IF NOT EXISTS skipMap Nested(key UInt16, bumps UInt64);

-- Filter by `hour`, the table's key.
CREATE OR REPLACE VIEW slice_counters AS
SELECT hour, hour + 5 * slice_index AS slice,
    toUInt64(whole_bumps + bumps_by_key[intDiv(slice_index, 12)] - skips_by_key[slice_index]) AS counter
FROM (
    SELECT hour, sumMap(mapFromArrays(minuteMap.key, minuteMap.bumps)) AS bumps_by_key,
        sumMap(mapFromArrays(skipMap.key, skipMap.bumps)) AS skips_by_key,
        toUInt64(sum(bumps) - bumps_by_key[60]) AS whole_bumps
    FROM hour_bumps GROUP BY hour)
ARRAY JOIN range(720) AS slice_index;

-- Upper bounds of `usage_run_minutes`, to find the runs that need exact sums. An unsealed minute is read without FINAL,
-- so it also counts replaced rows.
CREATE OR REPLACE VIEW run_minute_bounds AS
WITH (SELECT (groupArray((minute, latest)), toUInt32(min(minute)), toUInt32(max(minute))) FROM run_minutes_seals) AS seals
SELECT * EXCEPT (is_row, seal) FROM run_minutes_sealed
WHERE is_row = true AND (minute, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(seals.1) AS valid))
UNION ALL
SELECT toStartOfHour(minute) AS hour, toStartOfMinute(ts) AS minute, trace_id, countIf(part = 0) AS calls,
    sum(ifNull(e.billed_cost_usd, 0)) AS billed_cost_usd
FROM usage_raw AS e
WHERE trace_id != '' AND (minute < toDateTime(seals.2) OR minute > toDateTime(seals.3)
    OR minute IN (SELECT toDateTime(arrayJoin(range(seals.2, seals.3, 60)), 'UTC') EXCEPT SELECT arrayJoin(seals.1).1))
GROUP BY minute, trace_id;
