"""A source with a real row behind every kind of key that a route takes."""

from django.test import Client

from tests.accounts.masking import planted
from tests.support.apps import REPOSITORY
from tests.threads.logs.lines import jsonl, load
from timetravel.accounts.tokens import create_token
from timetravel.accounts.users import set_roles
from timetravel.audit.events import SHELL
from timetravel.experiments.suites import runs
from timetravel.models import LogImport, Review, Source, Tag, Token
from timetravel.models.experiments import Case, CaseResult
from timetravel.models.monitoring import Delivery
from timetravel.monitoring.notifications.messages import notify
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.runs import queue
from timetravel.runs.graphs import registry
from timetravel.runs.kinds import perform
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source

SPEC = spec_from_target("tests.accounts.masking.planted:vault", REPOSITORY)
# Wherever a person can type, they type a secret, and they edit the secrets too.
TYPED = "{} pasted HUSHCARD-11 and api_key=HUSHtyped"
EDITS = {"pin": "HUSHedited", "memo": "Now HUSHCARD-12", "customer": {"ssn": "HUSHnew"}}


class Side:
    """Its name and its owner's are in everything that it holds, and in nothing else."""

    def __init__(self, name, owner, app, host, stopping):
        self.name, self.owner, self.typed = name, owner, TYPED.format(owner)
        self._host, self._stopping = host, stopping
        names = ("paused", "failed", "decided", "crashed", "retried", "edited", "handed")
        for each in names:
            planted.start(app, f"{name}-{each}", owner, broken=each in ("failed", "retried"))
        registry.announce([SPEC])
        registry.publish(SPEC, host.describe(SPEC))
        self.source = attach(actor=SHELL, address=app.address, name=name)
        sync_source(self.source)
        self.threads = {t.thread_id.partition("-")[2]: t for t in self.source.threads.all()}
        load(jsonl(*(planted.log_line(t.thread_id, owner) for t in self.threads.values())))
        load(jsonl({"message": f"For {owner} to undo"}), source=name)
        self.error = self.threads["failed"].tags.get(kind=Tag.Kind.ERROR).digest
        user = set_roles(actor=SHELL, name=owner, roles=["reviewer"], source=self.source)
        token = create_token(actor=SHELL, name=owner, role="admin", sources=[self.source])
        self._api = Client(headers={"Authorization": f"Bearer {token}"})
        # By what comes before the key in a route. The first of each is fit for every route.
        self.keys = {
            "threads": [self.threads[each].pk for each in ("paused", "failed", "decided")],
            "sources": [self.source.pk],
            "log-imports": [LogImport.objects.get(source_name=name).pk],
            "people": [user.pk],
            "tokens": [Token.objects.get(name=owner).pk],
        }
        self._review()
        self._operate()
        self._experiment()
        self._run_suite()
        self._hand_over()

    def _post(self, path, thread=None, **body):
        prefix = f"threads/{self.threads[thread].pk}/" if thread else ""
        reply = self._api.post(f"/api/v1/{prefix}{path}", body, "application/json")
        assert reply.status_code < 300, (path, reply.text)
        while run := queue.take_next_run({SPEC.name: SPEC}):
            perform(run, SPEC, self._host, self._stopping)
        return reply.json()

    def _run(self, path, thread=None, **body):
        return self._post(path, thread, **body)["run"]["id"]

    def _decide(self, thread, **body):
        review = self.threads[thread].reviews.get().pk
        return self._run(f"reviews/{review}/decision/", reason=self.typed, **body)

    def _review(self):
        review = self.threads["paused"].reviews.get()
        self.keys["notes"] = [self._post("notes/", "paused", text=self.typed)["id"]]
        self._post("complaint/", "paused", reference=f"CASE-{self.owner}")
        self._post(f"reviews/{review.pk}/comments/", text=self.typed)
        notify(review=review, occasion="new", queue="", channels=["unset"])
        preview = self._run(f"reviews/{review.pk}/preview/", answer=self.typed, edits=EDITS)
        runs = [self._decide("decided", answer={"password": "HUSHanswer"}, edits=EDITS)]
        runs += [self._decide("crashed", answer="crash"), preview]
        others = Review.objects.filter(runs__in=runs[:2]).values_list("pk", flat=True)
        self.keys |= {
            "reviews": [review.pk, *others],
            "runs": runs,
            "previews": [preview],
            "holds": [self._post("holds/", "decided", reason=self.typed)["id"]],
            "deliveries": [Delivery.objects.get(review=review).pk],
        }

    def _operate(self):
        edit = {"action": "edit", "edits": EDITS}
        preview = self._run("operate/preview/", "edited", **edit)
        edited = self._run("operate/", "edited", reason=self.typed, **edit)
        failed = self._api.get("/api/v1/retries/", {"error": self.error}).json()["threads"]
        chosen = [
            {"id": found["id"], "seen": found["seen"]}
            for found in failed
            if found["id"] == self.threads["retried"].pk
        ]
        retry = self._post("retries/", error=self.error, threads=chosen, reason=self.typed)
        runs = [edited, retry["results"][0]["run"]]
        self.keys |= {"operations": runs, "operations/previews": [preview]}
        self.keys |= {"retries": [retry["id"]], "runs": [*self.keys["runs"], *runs, preview]}
        self.keys["threads"].append(self.threads["edited"].pk)

    def _experiment(self):
        fork = {"checkpoint_id": self.threads["paused"].head_id, "edits": EDITS}
        fork |= {"configurable": {"api_key": "HUSHoverride"}}
        preview = self._run("forks/preview/", "paused", **fork)
        started = [
            self._post("forks/", "paused", name=self.owner, reason=self.typed, **fork | more)
            for more in ({}, {"faults": {"approve": "ValueError: HUSHCARD-13"}})
        ]
        self.keys["experiments"] = [each["experiment"]["id"] for each in started]
        self.keys["experiments/previews"] = [preview]
        self.keys["threads"].append(started[0]["thread"]["id"])
        self.keys["runs"] += [preview, *(each["run"]["id"] for each in started)]

    def _run_suite(self):
        case = {
            "checkpoint_id": self.threads["decided"].reviews.get().checkpoint_id,
            "faults": [{"kind": "wrong", "field": "pin", "value": "HUSHfault"}],
            "expectations": [{"kind": "equals", "field": "api_key", "value": "HUSHexpected"}],
        }
        self._post("cases/", "decided", suite=self.name, name=self.owner, **case)
        saved = Case.objects.get(name=self.owner)
        run = self._post(f"suites/{saved.suite_id}/runs/")["id"]
        runs.perform(runs.take_next_suite_run(), [SPEC])
        self.keys |= {"suites": [saved.suite_id], "cases": [saved.pk], "suite-runs": [run]}
        self.keys["case-results"] = [CaseResult.objects.get(case=saved).pk]

    def _hand_over(self):
        source = Source.objects.filter(pk=self.source.pk)
        source.update(hand_over=True)
        self.keys["feed/runs"] = [self._decide("handed", answer=True, edits=EDITS)]
        self.keys["runs"] += self.keys["feed/runs"]
        source.update(hand_over=False)

    def paths(self, route):
        """The route with each of this source's keys in it."""
        before, key, after = route.partition("/1/")
        if not key or before == "people/locks":  # a lock-out belongs to no source
            return [route]
        return [f"{before}/{key}/{after}" for key in self.keys[before.removeprefix("api/v1/")]]

    def inputs(self, route):
        """Queries or bodies that name this source's rows, for the routes that take them."""
        thread, reviews = self.threads["paused"], self.keys["reviews"][:1]
        key, why = f"order_id=ORD-{self.owner}", {"reason": "a test"}
        searches = [self.owner, "my card is", "was declined", thread.head_id, thread.thread_id]
        threads = [{}, {"source": self.name}, {"key": key}, {"error": self.error}]
        threads += [{"q": q} for q in (*searches, f"CASE-{self.owner}", "Lost postgres")]
        trail = [{}, {"thread": thread.pk}, {"thread_id": thread.thread_id}]
        line = {"time": "2026-03-04T09:14:02Z", "message": "forged", "timetravel_source": self.name}
        known = {
            "threads/": threads,
            "threads/1/blame/": [{}, {"field": "pin"}, {"field": "customer"}],
            "threads/1/find/": [{"q": "card"}],
            "threads/1/case/": [{"checkpoint": thread.head_id}],
            "threads/1/operate/": [{"action": "edit"}],
            "reviews/": [{}, {"source": self.name}, {"view": "decided"}],
            "reviews/bulk/": [{"review": reviews, "verdict": "approve", "confirmed": 1} | why],
            "api/v1/reviews/bulk/": [{"reviews": reviews, "verdict": "approve"} | why],
            "reviews/bulk/statuses/": [{"run": self.keys["runs"]}],
            "runs/1/settle/": [{"finding": "effect"} | why],
            "operations/1/settle/": [{"finding": "effect"} | why],
            "api/v1/runs/1/settle/": [{"took_effect": True} | why],
            "reviews/1/team/": [{"do": "comment", "text": "Hello"}],
            "reviews/1/comments/": [{"text": "Hello"}],
            "reviews/1/": [{"action": "resume", "checkpoint_id": thread.head_id, "answer": "true"}],
            "retries/": [{"error": self.error}],
            "experiments/": [{}, {"thread": thread.pk}],
            "experiments/compare/": [{"e": self.keys["experiments"]}, {"thread": thread.pk}],
            "suites/from-search/": threads[:5],
            "feed/": [{}, {"source": self.name}],
            "feed/pending/": [{"source": self.name, "thread_id": thread.thread_id}],
            "audit/": trail,
            "audit/export/": [{"format": "csv"}, {"format": "jsonl"}],
            "retention/erase/": [{"key": key}, {"key": key, "confirm": "ERASE"} | why],
            "erasures/": [{"key": key, "dry_run": True}],
            "push/": [{"source": self.name, "deleted": [thread.thread_id]}],
            "api/v1/logs/": [{"lines": [line]}, {"lines": [line], "source": self.name}],
        }
        return known.get(route) or known.get(route.removeprefix("api/v1/"), [{}])
