"""Previews, records and finishes retags and erasures. `ingestion.corrections` defines their effect on a row."""
