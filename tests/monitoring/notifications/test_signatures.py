import base64
import hashlib
import hmac
import time

import pytest

from tests.monitoring.notifications.receivers import SECRET
from timetravel.client import BadSignature, verify_webhook
from timetravel.errors import Invalid
from timetravel.formats.signatures import signed_headers

BODY, OTHER = b'{"type":"test"}', "whsec_" + "A" * 43 + "="


def by_the_standard(timestamp):
    key, signed = base64.b64decode(SECRET[6:]), b"msg_1.%d.%s" % (timestamp, BODY)
    signature = base64.b64encode(hmac.new(key, signed, hashlib.sha256).digest()).decode()
    values = "msg_1", str(timestamp), f"v1a,ignored v1,{signature}"
    return dict(zip(("Webhook-Id", "Webhook-Timestamp", "Webhook-Signature"), values, strict=True))


def test_a_standard_signature_is_accepted_only_while_it_is_fresh():
    now = int(time.time())
    assert verify_webhook(BODY, by_the_standard(now), SECRET) == {"type": "test"}
    for stale in (now - 3600, now + 3600):
        with pytest.raises(BadSignature, match="within 300 seconds"):
            verify_webhook(BODY, by_the_standard(stale), SECRET)


@pytest.mark.parametrize("header", ["webhook-id", "webhook-timestamp", "webhook-signature"])
@pytest.mark.parametrize("value", ["", "1", "é\ud800"])
def test_a_changed_header_is_refused(header, value):
    with pytest.raises(BadSignature):
        verify_webhook(BODY, signed_headers(SECRET, "msg_1", BODY) | {header: value}, SECRET)


def test_another_body_or_secret_is_refused_and_two_secrets_both_work():
    headers = signed_headers(SECRET, "msg_1", BODY)
    for body, secret in ((BODY + b" ", SECRET), (BODY, OTHER)):
        with pytest.raises(BadSignature, match="does not match"):
            verify_webhook(body, headers, secret)
    both = signed_headers(f"{SECRET} {OTHER}", "msg_1", BODY)
    assert verify_webhook(BODY, both, SECRET) == verify_webhook(BODY.decode(), both, OTHER)


@pytest.mark.parametrize("secret", ["", "hunter2", "whsec_", "whsec_c2hvcnQ=", "whsec_" + "!" * 40])
def test_a_weak_secret_verifies_nothing(secret):
    with pytest.raises(Invalid, match="signing secret"):
        verify_webhook(BODY, signed_headers(SECRET, "msg_1", BODY), secret)
