-- The only tenant whose totals lack the record. It is null if that is unknown, as it is in all earlier rows.
-- An erasure clears `payload` and keeps this column.
ALTER TABLE dead_letter_records ADD COLUMN IF NOT EXISTS tenant Nullable(String);

CREATE OR REPLACE VIEW dead_letters AS
SELECT * FROM dead_letter_records FINAL WHERE id NOT IN (SELECT id FROM dead_letter_resolutions);
