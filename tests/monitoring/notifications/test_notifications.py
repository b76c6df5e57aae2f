import datetime as dt
import ssl
import subprocess

import pytest
from aiosmtpd.smtp import AuthResult
from django.db import transaction
from django.utils import timezone
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from tests.monitoring.notifications.receivers import (
    SECRET,
    at_once,
    mail_server,
    receiver,
    send_all,
)
from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for
from tests.support.reviews import signed_in
from tests.support.servers import program
from timetravel.archive.erasure import erase_thread
from timetravel.audit.events import SHELL
from timetravel.client import verify_webhook
from timetravel.conf import MaskingConfig
from timetravel.errors import Invalid
from timetravel.models import AuditEntry, Review
from timetravel.models.monitoring import Delivery
from timetravel.monitoring.notifications import channels, messages
from timetravel.monitoring.notifications.channels import endpoint_problems
from timetravel.monitoring.tasks import drain, send_due


def webhook(server):
    return {"url": server.url, "secret_env": "HOOK_SECRET"}


def smtp(inbox, **more):
    sender = "Reviews <reviews@example.com>"
    return {"host": "127.0.0.1", "port": inbox.port, "security": "none", "sender": sender} | more


def notify(review, *channels, occasion="new"):
    messages.notify(review=review, occasion=occasion, queue="refunds", channels=channels)


def test_a_webhook_is_signed_masked_and_links_to_the_review(ask, deliver, hook, configure):
    deliver(channels={"ops": webhook(hook)})
    configure(masking=MaskingConfig(patterns=[r"DE\d{8}"]))
    review = ask("Pay DE12345678?")
    notify(review, "ops", occasion="overdue")
    assert hook.requests == []
    send_all()
    [(_, headers, body)] = hook.requests
    event = verify_webhook(body, headers, SECRET)
    assert event["type"] == "review.overdue"
    assert event["data"]["url"] == f"https://tt.example/reviews/{review.pk}/"
    assert event["data"]["title"] == "Pay **********?"
    assert event["data"]["keys"]["order_id"] == "ORD-7"
    assert b"sk-planted" not in body
    send_all()
    assert len(hook.requests) == 1


def test_links_fall_back_on_the_address_that_is_served(ask, deliver, hook, configure, monkeypatch):
    deliver(channels={"ops": webhook(hook)})
    configure(base_url="")
    notify(ask(), "ops")
    monkeypatch.setenv("TIMETRAVEL_BASE_URL", "http://127.0.0.1:8000")
    send_all()
    assert hook.events()[0]["data"]["url"] == "http://127.0.0.1:8000/reviews/1/"


def test_nothing_of_an_encrypted_thread_is_told(ask, app, deliver, hook, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 32)
    app.saver.serde = EncryptedSerializer.from_pycryptodome_aes()
    deliver(channels={"ops": webhook(hook)})
    review = ask("Is the diagnosis right?")
    assert review.interrupt.value == "Is the diagnosis right?"
    notify(review, "ops")
    send_all()
    data = hook.events()[0]["data"]
    assert (data["title"], data["keys"]) == ("An encrypted question", {})


def test_each_mailbox_gets_one_letter_though_another_bounces(ask, deliver):
    with mail_server() as inbox:
        team = {"email": ["gone@example.com", "finance@example.com"]}
        deliver(channels={"team": team}, smtp=smtp(inbox))
        notify(ask("Rückzahlung?\r\nBcc: x@example.com =?utf-8?q?=0ACc:_y?= \x00"), "team")
        send_all()
        send_all()
    [(recipients, letter)] = inbox.letters
    assert recipients == ["finance@example.com"]
    assert letter["Subject"].startswith("[refunds] New review: Rückzahlung?")
    assert letter["Bcc"] is None and letter["Cc"] is None
    assert "Open it: https://tt.example/reviews/1/" in letter.get_content()
    assert Delivery.objects.get(status="waiting").error.endswith("550 No such mailbox")


@pytest.mark.parametrize("security", ["starttls", "tls"])
def test_mail_needs_a_trusted_certificate_and_the_right_password(
    ask, deliver, tmp_path, monkeypatch, security
):
    pem = tmp_path / "server.pem"
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mail -addext"
    names = ["subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem]
    subprocess.run([program("openssl"), *make.split(), *names], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(pem)
    tls = {"tls_context" if security == "starttls" else "ssl_context": context}

    def check(server, session, envelope, mechanism, given):
        return AuthResult(success=given.password == b"right", handled=False)

    with mail_server(authenticator=check, auth_require_tls=security == "starttls", **tls) as inbox:
        login = smtp(inbox, security=security, user="reviews", password_env="MAIL_PASSWORD")
        deliver(channels={"team": {"email": ["a@example.com"]}}, smtp=login)
        notify(ask(), "team")
        for name, value, error in (
            ("MAIL_PASSWORD", "wrong", "certificate verify failed"),
            ("SSL_CERT_FILE", str(pem), "refused the user or the password"),
            ("MAIL_PASSWORD", "right", ""),
        ):
            assert inbox.letters == []
            monkeypatch.setenv(name, value)
            send_all()
            assert error in Delivery.objects.get().error
    assert len(inbox.letters) == 1


def test_apprise_sends_and_follows_no_redirect(ask, deliver, hook, monkeypatch):
    deliver(channels={"chat": {"apprise_env": "CHAT_URL"}})
    monkeypatch.setenv("CHAT_URL", hook.url.replace("http", "json"))
    notify(ask(), "chat", occasion="failed")
    hook.statuses = [307]
    send_all()
    assert Delivery.objects.get().error.startswith("Apprise could not send it.")
    send_all()
    assert [path for path, _, _ in hook.requests] == ["/hook/path-secret"] * 2
    assert hook.events()[1]["title"] == "[refunds] Failed review: Refund 40?"
    assert "https://tt.example/reviews/1/" in hook.events()[1]["message"]


def test_failures_back_off_then_wait_for_an_admin(ask, deliver, hook):
    deliver(channels={"ops": webhook(hook)}, attempts=4)
    notify(ask(), "ops")
    hook.statuses = [500, 302, 429, 503]
    for delay, retry_after in ((5, ""), (10, "soon"), (600, "600")):
        hook.retry_after, began = retry_after, timezone.now()
        send_all()
        assert Delivery.objects.get().due_at >= began + dt.timedelta(seconds=delay)
    send_all()
    send_all()
    assert [path for path, _, _ in hook.requests] == ["/hook/path-secret"] * 4

    admin = signed_in("admin")
    page = admin.get("/deliveries/?view=failing").text
    assert "given up" in page and "It answered 503 Service Unavailable." in page
    assert "path-secret" not in page and SECRET not in page
    admin.post("/deliveries/again/")
    send_all()
    assert Delivery.objects.get().status == "sent"
    assert len({event["id"] for event in hook.events()}) == 1
    assert AuditEntry.objects.filter(event="delivery.retried").count() == 1


def test_an_endpoint_that_hangs_delays_no_other(ask, deliver, hook):
    with receiver() as dead:
        dead.responsive.clear()
        deliver(channels={"dead": webhook(dead), "live": webhook(hook)}, timeout=120)
        review = ask()
        senders = []
        for count in (1, 2):
            notify(review, "dead", "live")
            wait_for(lambda count=count: senders.extend(send_due()) or len(hook.requests) == count)
        wait_for(lambda: dead.requests)
        assert not Delivery.objects.filter(endpoint="channels.dead", status="sent")
        dead.responsive.set()
        for sender in senders:
            sender.join(60)
        send_all()
    assert len(dead.requests) == 2


@on_both_archives
def test_several_senders_send_each_message_once(ask, deliver, hook):
    deliver(channels={"ops": webhook(hook)})
    review = ask()
    for _ in range(20):
        notify(review, "ops")
    assert at_once(*[lambda: drain("channels.ops")] * 4) == [None] * 4
    assert len(hook.requests) == len({event["id"] for event in hook.events()}) == 20


def test_a_message_outlives_the_sender_that_took_it(ask, deliver, hook, monkeypatch):
    def die(*arguments):
        raise SystemExit

    deliver(channels={"ops": webhook(hook)})
    notify(ask(), "ops")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(channels.Webhook, "send", die)
        drain("channels.ops")
    drain("channels.ops")
    assert hook.requests == []
    send_all()
    assert len(hook.requests) == 1


@on_both_archives
def test_a_notification_shares_its_transaction_and_never_breaks_it(ask, deliver, hook, monkeypatch):
    deliver(channels={"ops": webhook(hook)})
    review = ask()
    with transaction.atomic():
        notify(review, "ops")
        transaction.set_rollback(True)
    monkeypatch.setattr(messages, "_describe", lambda *_: list(Review.objects.raw("SELECT no")))
    with transaction.atomic():
        notify(review, "ops")
        Review.objects.update(status="decided")
    assert (Review.objects.get().status, Delivery.objects.count()) == ("decided", 0)


def test_what_is_not_set_up_is_named_and_nothing_is_lost(ask, deliver, hook, monkeypatch):
    deliver(channels={"ops": webhook(hook)})
    monkeypatch.delenv("HOOK_SECRET")
    review = ask()
    notify(review, "ops", "typo")
    send_all()
    assert sorted(Delivery.objects.values_list("error", flat=True)) == [
        "The environment variable HOOK_SECRET is not set.",
        "timetravel.toml has no [delivery.channels.typo].",
    ]
    monkeypatch.setenv("HOOK_SECRET", "hunter2")
    assert "whsec_" in endpoint_problems()[0] and "hunter2" not in endpoint_problems()[0]
    erase_thread(actor=SHELL, thread=review.thread, reason="asked")
    assert not Delivery.objects.exists()


@pytest.mark.parametrize(
    ("channel", "message"),
    [
        ({}, "channels.x.email, url or apprise_env is needed"),
        ({"url": "file:///tmp/x", "secret_env": "S"}, "channels.x.url must be an http"),
        ({"url": "https://me:pw@example.com", "secret_env": "S"}, "no password"),
        ({"url": "https://example.com"}, "channels.x.secret_env is missing"),
        ({"email": ["a@example.com"], "apprise_env": "A"}, "only one of them"),
        ({"emails": ["a@example.com"]}, "channels.x.emails is not a setting. Did you mean email"),
        ({"url": 3, "secret_env": "S"}, "delivery.channels.x.url must be text"),
        ("ops", "delivery.channels.x must be a table"),
        ({"email": ["finance"]}, "not an email address"),
        ({"email": ["a@example.com"]}, "delivery.smtp.host is missing"),
    ],
)
def test_bad_configuration_names_the_setting(deliver, channel, message):
    with pytest.raises(Invalid, match=message):
        deliver(channels={"x": channel})


def test_a_new_channel_is_one_class(ask, deliver, monkeypatch):
    sent = []

    class Pager(channels.Channel):
        medium = "pager"
        number: str

        @property
        def shown(self):
            return self.number

        def send(self, message):
            sent.append((self.number, message.as_text()[0]))

    monkeypatch.setattr(channels, "CHANNELS", (*channels.CHANNELS, Pager))
    deliver(channels={"night": {"number": "555-0100"}})
    notify(ask(), "night")
    send_all()
    assert sent == [("555-0100", "[refunds] New review: Refund 40?")]
    page = signed_in("admin").get("/deliveries/").text
    assert "Pager to <code>555-0100</code>" in page and 'value="channels.night"' in page
