"""Sources."""

from django.db import models
from django.utils import timezone

from timetravel import conf

from .fields import AnyJson, AnyText
from .kinds import Capabilities, Kind, capabilities_of, kind_choices


class Source(models.Model):
    """Where threads come from."""

    Kind = Kind
    # How `error` begins when the file, the database or its tables are not there.
    GONE = "The store is gone."

    name = models.CharField(max_length=100, unique=True)
    kind = models.CharField(max_length=20, choices=kind_choices)
    # Fit to show. A server's URL, with its password, is in `secret` or in the variable `url_env`.
    address = AnyText(default="")
    secret = models.TextField(default="")
    url_env = models.TextField(default="")
    schema = models.TextField(default="")
    # The same for every address that leads to one store.
    identity = models.CharField(max_length=64, default="")
    # The Agent Server or Aegra that runs its threads, and the headers for it, which are encrypted.
    # See `sources.agent_servers.connection.Server`.
    server_url = AnyText(default="")
    server_headers = models.TextField(default="")
    # The server whose own tables are in its store, by name, whether or not its URL is known.
    owner = models.CharField(max_length=20, default="")
    # Its server may resume another user's run as the user that `server_headers` stand for.
    resume_as_own_user = models.BooleanField(default=False)

    # A source's experiments live in a source of their own, which has no store to write to.
    origin = models.OneToOneField("self", models.CASCADE, null=True, related_name="lab")

    graph = models.TextField(default="")
    interrupt_before = AnyJson(default=list)
    interrupt_after = AnyJson(default=list)
    read_only = models.BooleanField(default=False)
    # Its application reads decisions from the feed, and resumes its runs itself.
    hand_over = models.BooleanField(default=False)
    follow_deletions = models.BooleanField(default=False)
    # Put an encrypted store's text into the search index, where it is not encrypted.
    index_encrypted = models.BooleanField(default=False)
    # State paths, such as "order.id", whose values are business keys.
    key_paths = AnyJson(default=list)
    paused = models.BooleanField(default=False)

    attached_at = models.DateTimeField(default=timezone.now)
    cursor = AnyJson(default=dict)
    # Everything that the store held at this time is in the archive.
    synced_at = models.DateTimeField(null=True)
    error = AnyText(default="")
    # While a long read is under way: how much is done, and how much there is.
    progress = AnyJson(default=list)
    # What a mirroring client last reported about its saver.
    report = AnyJson(default=dict)

    class Meta:
        ordering = ["name"]
        constraints = [
            models.UniqueConstraint(
                fields=["identity"], condition=~models.Q(identity=""), name="one_source_per_store"
            )
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def capabilities(self) -> Capabilities:
        usual = capabilities_of(self.kind)
        return usual.with_server() if self.server_url else usual

    @property
    def needs_hand_over(self) -> bool:
        """Whether its reviews cannot be decided until its application takes decisions over."""
        return self.capabilities.live and not (self.capabilities.can_resume or self.hand_over)

    @property
    def progress_unit(self) -> str:
        """What `progress` counts. A server's API does not say how many checkpoints there are."""
        return "checkpoints" if self.capabilities.lossless else "threads"

    @property
    def blind_spots(self) -> str:
        """What its server's API leaves out, and what to do about that."""
        if self.cursor.get("server") != "Aegra":
            return ""
        return (
            "Aegra's API shows only the threads of the user that timetravel connects as. It hides "
            "their answers, and tells of an edit only with the next run. Attach Aegra's Postgres "
            "to see everything."
        )

    @property
    def lags(self) -> bool:
        """Whether its store was last read longer ago than health allows."""
        limit = conf.current().health.sync_lag
        if not self.capabilities.synced or not (self.synced_at and limit):
            return False
        return (timezone.now() - self.synced_at).total_seconds() >= limit

    @property
    def trouble(self) -> str:
        """What `error` amounts to, in words that follow its name and are fit for any viewer."""
        if not self.error:
            return ""
        if self.error.startswith(self.GONE):
            return "cannot be read: its store is gone"
        if self.cursor.get("skipped") and self.error.startswith("Thread "):
            return "has threads that cannot be read"
        return "cannot be read"


class ServedGraph(models.Model):
    """A graph as a source's server describes it. No code comes with it, so nothing here runs it."""

    source = models.ForeignKey(Source, models.CASCADE, related_name="served_graphs", db_index=False)
    name = AnyText()
    info = AnyJson(default=dict)  # the `levels` of a `runner.protocol.jobs.GraphInfo`

    class Meta:
        ordering = ["name"]
        constraints = [
            models.UniqueConstraint(fields=["source", "name"], name="one_served_graph_per_name")
        ]

    def __str__(self) -> str:
        return self.name
