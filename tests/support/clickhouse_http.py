"""The process of `ClickHouseServer`: `python -m tests.support.clickhouse_http DIRECTORY PORT [CONFIG_FILE]`.

It also runs under Python 3.14 with older engines, so it imports nothing from this project.
"""

import base64
import email
import json
import re
import sys
import tempfile
import uuid
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import chdb
import pyarrow as pa
from clickhouse_connect.driver._backend.chdb_backend import CHDB_TRANSPORT_SETTINGS
from clickhouse_connect.driver.binding import format_str, quote_identifier

NON_SETTING_PARAMETERS = CHDB_TRANSPORT_SETTINGS | {"query", "default_format", "user", "password"}
INSERT_WITH_DATA = re.compile(
    rb"\s*(INSERT\s+INTO\s(?:(?!\b(?:SELECT|VALUES)\s).)*?)\sFORMAT\s+(\w+)[ \t]*\n?", re.I | re.S
)
FORMAT_CLAUSE = re.compile(r"\bFORMAT\s+(\w+)\s*(?:SETTINGS\s[^;]*)?;?\s*$", re.I)
MAX_REQUEST_LINE_BYTES = 8 * 1024  # the default of nginx
MAX_FIELD_BYTES = 128 * 1024  # the default of `http_max_field_value_size`
MAX_QUERY_BYTES = 256 * 1024  # the default of `max_query_size`
STATUS_BY_CODE = {
    **dict.fromkeys([6, 26, 27, 36, 38, 41, 43, 53, 62, 72, 117, 376], 400),  # unparsable query or data
    **dict.fromkeys([46, 47, 50, 56, 60, 73, 81, 115], 404),  # unknown table, column, setting...
    **dict.fromkeys([164, 497], 403),
    48: 501,
    159: 408,
}


def execute_statement(dsn, query, options, user=None):
    """Run one statement, which may include insert data, on a new connection. Return (body, format, summary)."""
    params = {name.removeprefix("param_"): value for name, value in options.items() if name.startswith("param_")}
    settings = [
        f"{quote_identifier(name)} = {format_str(value)}"
        for name, value in options.items()
        if name not in NON_SETTING_PARAMETERS and not name.startswith("param_")
    ]
    with closing(chdb.connect(dsn)) as engine:
        if query_id := options.get("query_id"):  # chDB accepts no query id, so `log_comment` holds it
            engine.query(f"SET log_comment = {format_str(query_id)}")
        if user:
            engine.query(f"EXECUTE AS {quote_identifier(user)}")
        if options.get("database"):
            engine.query(f"USE {quote_identifier(options['database'])}")
        if settings:
            engine.query(f"SET {', '.join(settings)}")
        if insert := INSERT_WITH_DATA.match(query):
            _insert_data(engine, insert[1].decode(), insert[2].decode(), query[insert.end() :], params)
            return b"", None, {}
        if len(query) > MAX_QUERY_BYTES:
            raise ValueError("Code: 62. DB::Exception: Max query size exceeded. (SYNTAX_ERROR)")
        sql = re.sub(r"^KILL QUERY WHERE query_id\b", "KILL QUERY WHERE Settings['log_comment']", query.decode())
        if ";" in sql.rstrip("; \n"):
            engine.query(f"SELECT formatQuery({format_str(sql)})")  # like a server, rejects a second statement
        format_clause = FORMAT_CLAUSE.search(sql)
        if output_format := format_clause[1] if format_clause else options.get("default_format"):
            result = engine.query(sql, output_format, params=params)
            return result.bytes(), output_format, {"read_rows": str(result.storage_rows_read())}
        # Only the header line distinguishes a result without rows from a statement without a result.
        names, _, rows = engine.query(sql, "TabSeparatedWithNames", params=params).bytes().partition(b"\n")
        return rows, "TabSeparated" if names else None, {}


def _insert_data(engine, head, data_format, data, params):
    if not data:
        return
    target, *settings = re.split(r"(?i)(?=\sSETTINGS\s)", head, maxsplit=1)
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        sql = f"{target} FROM INFILE {format_str(file.name)}{''.join(settings)} FORMAT {data_format}"
        engine.query(sql, params=params)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # a client that disconnects during a request inserts nothing
            super().handle()

    def do_GET(self):
        if "query=" in self.path:
            self.do_POST()
        else:
            self._send_response(200, b"Ok.\n", {})

    def do_POST(self):
        options = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        body = self._read_body()
        if len(self.raw_requestline) > MAX_REQUEST_LINE_BYTES:
            self._send_response(414, b"Request-URI Too Large\n", {})
            return
        if encoding := self.headers["Content-Encoding"]:
            body = pa.input_stream(pa.py_buffer(body), encoding).read()
        if self.headers.get_content_type() == "multipart/form-data":
            mime_header = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
            multipart = email.message_from_bytes(mime_header + body)
            for field in multipart.get_payload():
                options[field.get_param("name", header="Content-Disposition")] = field.get_payload(decode=True).decode()
            body = b""
        query = options["query"].encode() + b"\n" + body if "query" in options else body
        headers = {"X-ClickHouse-Query-Id": options.get("query_id") or str(uuid.uuid4())}
        try:
            if any(len(value.encode()) > MAX_FIELD_BYTES for value in options.values()):
                raise ValueError("Code: 1000. HTML Form Exception: Field value too long")
            data, output_format, summary = execute_statement(self.server.dsn, query, options, self._get_user())
        except Exception as error:
            code = int(match[1]) if (match := re.search(r"Code: (\d+)", str(error))) else 1001
            headers["X-ClickHouse-Exception-Code"] = code
            self._send_response(STATUS_BY_CODE.get(code, 500), f"{error}\n".encode(), headers)
        else:
            if output_format:
                headers["X-ClickHouse-Format"] = output_format
            headers["X-ClickHouse-Timezone"] = options.get("session_timezone") or self.server.timezone
            self._send_response(200, data, headers | {"X-ClickHouse-Summary": json.dumps(summary)})

    def log_message(self, *_):
        pass

    def _get_user(self):
        if not self.server.access_control or not self.headers["Authorization"]:
            return None
        user = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode().partition(":")[0]
        return None if user == "default" else user

    def _read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self._read_exactly(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline().strip() or b"0", 16):
            chunks.append(self._read_exactly(size + 2)[:-2])
        self._read_exactly(2)
        return b"".join(chunks)

    def _read_exactly(self, size):
        data = self.rfile.read(size)
        if len(data) < size:
            raise ConnectionError("the request body is truncated")
        return data

    def _send_response(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def main(directory, port, config_file=None):
    dsn = f"{directory}?config-file={config_file}" if config_file else directory
    # The engine runs for as long as it has an open connection.
    with closing(chdb.connect(dsn)) as engine, Server(("127.0.0.1", int(port)), Handler) as server:
        server.dsn = dsn
        server.access_control = config_file is not None
        server.timezone = engine.query("SELECT timezone()", "TabSeparated").bytes().decode().strip()
        print("serving", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
