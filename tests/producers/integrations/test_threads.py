import asyncio

import tokenbook
from tokenbook.attribution import get_current_labels


def get_tenant(_=None):
    return get_current_labels().get("tenant")


def test_each_task_has_its_submitters_tags_and_a_reused_thread_keeps_none():
    with tokenbook.ThreadPoolExecutor(1) as pool:
        with tokenbook.tags(tenant="acme"):
            assert list(pool.map(get_tenant, range(3))) == ["acme"] * 3
        assert pool.submit(get_tenant).result() is None


def test_the_pool_works_as_an_event_loops_default_executor():
    async def main():
        asyncio.get_running_loop().set_default_executor(tokenbook.ThreadPoolExecutor())
        with tokenbook.tags(tenant="acme"):
            return await asyncio.get_running_loop().run_in_executor(None, get_tenant)

    assert asyncio.run(main()) == "acme"
