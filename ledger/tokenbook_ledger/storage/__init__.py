"""The ClickHouse connection, migrations, event rows, rollups, offsets and retention."""
