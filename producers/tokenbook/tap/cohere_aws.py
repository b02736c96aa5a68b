"""Cohere's Bedrock and SageMaker clients use Cohere's URL; a request hook redirects to AWS after the tap has run."""

from dataclasses import replace
from inspect import getclosurevars
from typing import Any

from tokenbook.dialects.routes import Route
from tokenbook.dialects.values import to_label


def resolve_aws_route(client: Any, route: Route) -> Route:
    for hook in client.event_hooks["request"]:
        if getattr(hook, "__module__", None) == "cohere.aws_client":
            hook_variables = getclosurevars(hook).nonlocals
            # SageMaker is billed by the hour, so it must not get Bedrock's token prices.
            provider = "sagemaker" if hook_variables.get("service") == "sagemaker" else "aws"
            return replace(route, provider=provider, region=to_label(hook_variables.get("aws_region")))
    return route
