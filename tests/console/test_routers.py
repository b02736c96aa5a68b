from importlib import import_module

from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient

from tokenbook_console.server.app import create_app
from tokenbook_console.server.routers import RESOURCES_BY_MODULE


def list_resources(routes):
    return {route.path.split("/")[2] for route in iter_route_contexts(routes) if route.path.startswith("/v1/")}


def test_each_module_lists_the_resources_of_its_routes():
    for module, resources in RESOURCES_BY_MODULE.items():
        assert set(resources.split()) == list_resources(import_module(f"tokenbook_console.{module}").router.routes)


def test_a_request_includes_only_the_routers_of_its_resource(services):
    app = create_app(services, for_owner=True, lazy_routers=True)
    client = TestClient(app)
    assert client.get("/v1/tokens").status_code == 200
    assert list_resources(app.routes) == {"tokens"}
    assert client.get("/healthz").status_code == 200
    assert list_resources(app.routes) == list_resources(create_app(services, for_owner=True).routes)


def test_lazy_routers_serve_free_form_sql_only_to_the_owner(services):
    assert TestClient(create_app(services, lazy_routers=True)).post("/v1/sql", json={"sql": "1"}).status_code == 404
