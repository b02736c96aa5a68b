from datetime import timedelta
from unittest.mock import Mock

from clickhouse_connect.driver.exceptions import OperationalError

from tokenbook_ledger.health.worker_reports import load_worker_reports
from tokenbook_stream.health import Health
from tokenbook_stream.reporter import HealthReporter, report_health_in_background


def test_a_report_is_written_only_for_a_problem_its_repeats_and_its_end():
    health, db = Health(), Mock()
    reporter, start = HealthReporter(db), health.build_report().at

    def is_written(seconds):
        db.reset_mock()
        reporter.save_if_due(health.build_report()._replace(at=start + timedelta(seconds=seconds)))
        return db.insert_rows.called

    assert not is_written(0)
    health.report_outage("Kafka", "refused")
    assert [is_written(seconds) for seconds in (2, 4, 10)] == [True, False, True]
    health.report_success("Kafka")
    db.insert_rows.side_effect = [OperationalError("down"), None]
    assert [is_written(seconds) for seconds in (12, 14, 16, 100)] == [True, True, False, False]


def test_a_stop_is_stored_with_causes_but_without_error_texts(db):
    health = Health()
    with report_health_in_background(db, health):
        health.report_outage("Kafka", "private text")
        health.report_failure("sealing", "ValueError", "private text")
    (report,) = load_worker_reports(db)
    assert report[2:] == (["Kafka"], {"sealing": "ValueError"}, False, True)
