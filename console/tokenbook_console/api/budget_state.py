import asyncio

from fastapi import APIRouter

from tokenbook_console.api.context import Caches, TenantIngester
from tokenbook_ledger.budgets.enforcement.results import BudgetStateRequest, BudgetStateResponse

router = APIRouter(tags=["alerts"])


@router.post("/v1/budgets/state")
async def sync_budget_state(body: BudgetStateRequest, principal: TenantIngester, caches: Caches) -> BudgetStateResponse:
    """Report a process's spend in the scopes that it names, and get their budgets and its grants."""
    return await asyncio.wrap_future(caches.enforcement.submit_request(body, principal.tenant))
