"""One attempt to send one message. No error names an address or a password."""

import json
import smtplib
import ssl
from contextlib import closing, suppress
from email.message import EmailMessage
from email.utils import format_datetime, parseaddr
from http.client import responses
from typing import Any
from urllib.parse import urlencode

from django.urls import reverse

from timetravel import conf
from timetravel.client import http
from timetravel.conf import SECURITY_PORTS
from timetravel.errors import Invalid, TimetravelError
from timetravel.formats.signatures import signed_headers
from timetravel.formats.values import one_line
from timetravel.models.notifications import Delivery

from .endpoints import Endpoint, variable
from .feed import event_of

# MERGED: A delivery as JSON for a program, or as text for a person.

TEST = "test"
HEADINGS = {
    "review.new": "New review",
    "review.overdue": "Overdue review",
    "review.escalated": "Escalated review",
    "review.failed": "Failed review",
    "review.assigned": "Review assigned",
    "review.second_approval": "Second approval needed",
    "review.untaken": "Decision not taken by the application",
    "review.ran_twice": "Step also run by the application",
    "run.ended": "Outcome",
    "decision.handed_over": "Decision handed over",
    "health.crossed": "Threshold crossed",
    "health.recovered": "Threshold no longer crossed",
    TEST: "Test message",
}
_FACTS = {"queue": "Queue", "holder": "With", "source": "Source", "node": "Node"}


def _link(delivery: Delivery) -> str:
    """Made when it is sent, since a command that queued it does not know the server's address."""
    base, home = conf.base_url().rstrip("/"), reverse("timetravel:home")
    if delivery.review_id:
        path = reverse("timetravel:review", args=[delivery.review_id])
    elif delivery.kind.startswith("health."):
        path = f"{reverse('timetravel:health')}?{urlencode({'source': delivery.data['source']})}"
    else:
        path = reverse("timetravel:deliveries")
    return base.removesuffix(home.rstrip("/")) + path


def as_event(delivery: Delivery) -> dict[str, Any]:
    if delivery.entry:
        return event_of(delivery.entry)
    return {
        "id": f"msg_{delivery.uid.hex}",
        "type": delivery.kind,
        "timestamp": delivery.created_at.isoformat(),
        "data": delivery.data | {"url": _link(delivery)},
    }


def _line(value: Any, width: int = 160) -> str:
    return "".join(char if char.isprintable() else "\ufffd" for char in one_line(value, width))


def as_text(delivery: Delivery) -> tuple[str, str]:
    """A subject and a body. Each value is one line, so none can pass for a header or the link."""
    data, heading = delivery.data, HEADINGS.get(delivery.kind, delivery.kind)
    if delivery.kind == TEST:
        return f"[timetravel] {heading}", f"This channel works.\n\n{_link(delivery)}\n"
    if delivery.kind.startswith("health."):
        title = f"{heading}: {_line(data['title'])}"
        lines = [title, "", _line(data["summary"], 400), "", f"Open it: {_link(delivery)}"]
        return f"[timetravel] {title}", "\n".join(lines) + "\n"
    title = _line(data["title"]) or "(no text)"
    facts = [(label, data[name]) for name, label in _FACTS.items() if data.get(name)]
    facts += [("Thread", data["thread_id"]), *data["keys"].items()]
    if data.get("needs_attention"):
        facts.insert(0, ("Needs attention", "its run did not finish, so the thread is stuck"))
    lines = [f"{heading}: {title}", "", f"Open it: {_link(delivery)}", ""]
    lines += [f"{_line(name)}: {_line(value)}" for name, value in facts]
    subject = f"[{_line(data['queue'], 40) or 'timetravel'}] {heading}: {_line(title, 100)}"
    return subject, "\n".join(lines) + "\n"


class NotSent(TimetravelError):
    def __init__(self, message: str, retry_after: int = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def send(delivery: Delivery, endpoint: Endpoint) -> None:
    if endpoint.problem:
        raise Invalid(endpoint.problem)
    if endpoint.mailboxes:
        _mail(delivery, endpoint)
    elif endpoint.apprise_env:
        _apprise(delivery, endpoint)
    else:
        _post(delivery, endpoint)


def _cause(error: object) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer within {conf.current().delivery.timeout:g} seconds"
    return getattr(error, "strerror", None) or type(error).__name__


def _post(delivery: Delivery, endpoint: Endpoint) -> None:
    event = as_event(delivery)
    body = json.dumps(event, separators=(",", ":")).encode()
    headers = signed_headers(endpoint.secret(), event["id"], body)
    try:
        with http.request(endpoint.url(), body, headers, conf.current().delivery.timeout) as reply:
            status, wait = reply.status_code, reply.headers.get("Retry-After", "")[:9]
    except http.Unreachable as error:
        raise NotSent(f"It could not be reached: {error}.") from None
    if not reply.is_success:
        said = f"It answered {status} {responses.get(status, '')}".strip() + "."
        if reply.is_redirect:
            said += " Redirects are not followed: set the final address."
        raise NotSent(said, int(wait) if wait.isdecimal() else 0)


def _letter(delivery: Delivery, sender: str, recipients: list[str]) -> EmailMessage:
    subject, body = as_text(delivery)
    letter = EmailMessage()
    # The library would decode an encoded word in it, line breaks and all.
    letter["Subject"] = subject.replace("=?", "= ?")
    letter["From"], letter["To"] = sender, ", ".join(recipients)
    letter["Date"] = format_datetime(delivery.created_at)
    letter["Message-ID"] = f"<{delivery.uid.hex}@{parseaddr(sender)[1].rpartition('@')[2]}>"
    letter["Auto-Submitted"] = "auto-generated"
    letter.set_content(body, cte="quoted-printable")
    return letter


def _mail(delivery: Delivery, endpoint: Endpoint) -> None:
    smtp, timeout = conf.current().delivery.smtp, conf.current().delivery.timeout
    if delivery.mailbox and delivery.mailbox not in endpoint.mailboxes:
        raise Invalid(f"{delivery.mailbox} is no longer one of this channel's addresses.")
    recipients = [delivery.mailbox] if delivery.mailbox else endpoint.mailboxes
    letter = _letter(delivery, smtp.sender, recipients)
    address = smtp.host, smtp.port or SECURITY_PORTS[smtp.security]
    try:
        server = (
            smtplib.SMTP_SSL(*address, timeout=timeout, context=ssl.create_default_context())
            if smtp.security == "tls"
            else smtplib.SMTP(*address, timeout=timeout)
        )
        with closing(server):
            if smtp.security == "starttls":
                server.starttls(context=ssl.create_default_context())
            if smtp.user:
                server.login(smtp.user, variable(smtp.password_env))
            server.send_message(letter)
            with suppress(OSError):  # it has the mail, so a bad farewell is no reason to repeat it
                server.quit()
    except smtplib.SMTPAuthenticationError:
        raise NotSent("The mail server refused the user or the password.") from None
    except smtplib.SMTPRecipientsRefused as error:
        raise _refused(*next(iter(error.recipients.values()))) from None
    except smtplib.SMTPResponseException as error:
        raise _refused(error.smtp_code, error.smtp_error) from None
    except smtplib.SMTPException as error:
        raise NotSent(f"The mail server could not be used: {one_line(str(error))}") from None
    except OSError as error:
        raise NotSent(f"The mail server could not be reached: {_cause(error)}.") from None


def _refused(code: int, reply: bytes | str) -> NotSent:
    text = reply if isinstance(reply, str) else reply.decode(errors="replace")
    return NotSent(f"The mail server answered {code} {one_line(text)}")


def _apprise(delivery: Delivery, endpoint: Endpoint) -> None:
    import apprise

    service = apprise.Apprise(asset=apprise.AppriseAsset(http_redirects=False, async_mode=False))
    if not service.add(variable(endpoint.apprise_env)) or len(service) != 1:
        raise Invalid(f"{endpoint.apprise_env} must hold one URL that Apprise knows.")
    subject, body = as_text(delivery)
    if not service.notify(title=subject, body=body, body_format=apprise.NotifyFormat.TEXT):
        raise NotSent("Apprise could not send it. The server's log has the service's answer.")
