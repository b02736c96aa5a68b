"""A shop's support bot, on a fake provider that simulates prefix caching. It needs no API key and costs nothing.

    tokenbook up                  # in another terminal
    python examples/rag_app.py
    tokenbook rag

It runs the same conversations twice: with the chunks before the history, then after it. Compare the saving that
`tokenbook rag` predicts from the first run with the difference between the two bills.
"""

import argparse
import random
import re
import uuid
from decimal import Decimal

import anthropic
import httpx2
import openai

import tokenbook
from tokenbook_console.demo.provider import FakeProvider

PROMPT_ORDERS = ("chunks-first", "history-first")
PRODUCTS = ["kettle", "toaster", "blender", "lamp", "heater", "speaker", "router", "camera", "printer", "scale"]
TOPICS = ["returns", "warranty", "delivery", "cleaning", "repairs", "recycling"]
SYSTEM_PROMPT = (
    "You answer questions for a shop that sells household devices. Use only the articles you are given.\n"
    + "".join(
        f"When a customer asks about {topic} for a {product}, name the article that you rely on and be brief.\n"
        for topic in TOPICS
        for product in PRODUCTS
    )
)
MODELS = [f"m{number}" for number in range(10, 30)]
ARTICLES = {
    (product, model, topic): " ".join(
        f"The {product} {model}, {topic}, rule {rule}: tell the shop within {rule * 7} days, and keep the receipt."
        for rule in range(random.Random(product + model + topic).randint(6, 16))
    )
    for product in PRODUCTS
    for model in MODELS
    for topic in TOPICS
}
CANDIDATE_COUNT, TOP_K = 12, 4


class SupportBot:
    def __init__(self, url: str, provider: str, order: str) -> None:
        self.provider, self.order = provider, order
        gpt = openai.OpenAI(base_url=f"{url}/v1", api_key="dummy", http_client=httpx2.Client(trust_env=False))
        claude = anthropic.Anthropic(base_url=url, api_key="dummy", http_client=httpx2.Client(trust_env=False))
        # A loopback address does not identify a provider, so pass `provider`. With the real hosts, `init` is enough.
        self.gpt = tokenbook.wrap(gpt, provider="openai")
        self.claude = tokenbook.wrap(claude, provider="anthropic")

    def build_index(self) -> None:
        with tokenbook.tags(step="index", index_version="articles-1"):
            self.gpt.embeddings.create(model="text-embedding-3-small", input=list(ARTICLES.values()))

    def retrieve_articles(self, question: str) -> list[str]:
        with tokenbook.tags(step="embed"):
            self.gpt.embeddings.create(model="text-embedding-3-small", input=question)
        # The fake provider's vectors are meaningless, so word overlap replaces the vector store and the reranker.
        words = set(re.findall(r"\w+", question))
        candidates = sorted(ARTICLES, key=lambda key: -len(words.intersection(key)))[:CANDIDATE_COUNT]
        tokenbook.record("pinecone", category="vector_search", step="search", cost_usd="0.00002")
        tokenbook.record("self-hosted", category="compute", step="rerank", cost_usd="0.0001")
        return [ARTICLES[key] for key in candidates[:TOP_K]]

    def generate_answer(self, history: list[dict], articles: list[str], question: str) -> str:
        context = {"role": "user", "content": "\n\n".join(articles)}
        if self.provider == "anthropic" and history:
            history = [*history[:-1], {"role": "assistant", "content": build_cached_content(history[-1]["content"])}]
        messages = [context, *history] if self.order == "chunks-first" else [*history, context]
        messages.append({"role": "user", "content": question})
        with tokenbook.tags(step="generate"), tokenbook.chunks(articles, chunk_size=400, rerank_depth=CANDIDATE_COUNT):
            if self.provider == "anthropic":
                reply = self.claude.messages.create(
                    model="claude-sonnet-5",
                    system=build_cached_content(SYSTEM_PROMPT),
                    messages=messages,
                    max_tokens=600,
                )
                return reply.content[0].text
            messages.insert(0, {"role": "system", "content": SYSTEM_PROMPT})
            reply = self.gpt.chat.completions.create(model="gpt-5.2", messages=messages, max_completion_tokens=600)
            return reply.choices[0].message.content

    def run_conversation(self, rng: random.Random, turn_count: int) -> None:
        history: list[dict] = []
        for _ in range(turn_count):
            product, model, topic = expected_key = rng.choice(list(ARTICLES))
            product_name = f"{product} {model}" if rng.random() < 0.85 else product
            question = f"About order {rng.randrange(10**6)}: what are the rules on {topic} for my {product_name}?"
            trace_id = f"ans_{uuid.uuid4().hex}"
            with tokenbook.tags(workflow="shop-answer", trace_id=trace_id, prompt_version=self.order):
                articles = self.retrieve_articles(question)
                reply = self.generate_answer(history, articles, question)
            history += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            # The fake replies are meaningless, so an answer counts as correct if the expected article was retrieved.
            tokenbook.outcome(trace_id, correct=ARTICLES[expected_key] in articles)


def build_cached_content(text: str) -> list[dict]:
    return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]


def run_conversations(provider: str, order: str, conversation_count: int, seed: int) -> Decimal:
    """Return the total that the fake provider billed, in USD."""
    rng = random.Random(seed)
    with FakeProvider() as fake_provider:
        bot = SupportBot(fake_provider.url, provider, order)
        bot.build_index()
        for _ in range(conversation_count):
            bot.run_conversation(rng, turn_count=rng.randint(4, 7))
        return sum((entry.cost_usd for entry in fake_provider.ledger), Decimal(0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--provider", choices=("openai", "anthropic"), default="openai")
    parser.add_argument("--order", choices=PROMPT_ORDERS, help="run only this prompt order")
    parser.add_argument("--conversations", type=int, default=12)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    options = parser.parse_args()

    # Sample every call. By default, only some calls of such a burst are sampled.
    tokenbook.init(service="shop-bot", segment_sample=1)
    for order in [options.order] if options.order else PROMPT_ORDERS:
        billed_usd = run_conversations(options.provider, order, options.conversations, options.seed)
        print(f"{order}: the provider billed ${billed_usd:.6f}")
    if not tokenbook.flush(timeout=30):
        raise SystemExit("The events have not reached the ledger. Is `tokenbook up` running?")


if __name__ == "__main__":
    main()
