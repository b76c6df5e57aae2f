from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.graph import START, MessagesState, StateGraph

from tests.support.reviews import signed_in
from timetravel.archive.history import ArchivedHistory, Steps
from timetravel.formats.masks import Masks
from timetravel.formats.values import same
from timetravel.threads.reports import thread_report
from timetravel.threads.serializers import CheckpointSerializer
from timetravel.threads.states import ViewedHistory

chat = (
    StateGraph(MessagesState)
    .add_node("reply", lambda state: {"messages": [AIMessage(f"Reply {len(state['messages'])}")]})
    .add_edge(START, "reply")
    .compile()
)


def talk(reviews, *messages):
    for message in messages:
        reviews.app.graph(chat).invoke({"messages": [message]}, reviews.app.config("t-1"))
    reviews.sync()
    return reviews.thread()


def test_states_that_share_their_values_are_as_if_each_were_decoded_alone(reviews):
    said = [HumanMessage(f"Question {number}", id=f"m{number}") for number in range(9)]
    thread = talk(reviews, *said, HumanMessage("Question X", id="m1"), RemoveMessage("m0"))
    keys, alone = list(Steps(thread)), ArchivedHistory(thread)
    for order in (keys, keys[::-1]):
        viewed = ViewedHistory(thread)
        assert all(same(viewed.state(key).values, alone.state(key).values) for key in order)
    later, earlier = (viewed.state(key).values["messages"] for key in (keys[5], keys[4]))
    assert earlier[0] is later[0]


def test_showing_a_new_message_does_not_mask_the_whole_conversation(reviews, monkeypatch):
    thread = talk(reviews, *(HumanMessage(f"Question {number}") for number in range(3)))
    masked, text = [], Masks.text
    monkeypatch.setattr(Masks, "text", lambda self, raw: masked.append(raw) or text(self, raw))
    assert "Reply 5" in signed_in("viewer").get(thread.get_absolute_url(), {"tab": "changes"}).text
    assert "Reply 5" in masked
    assert "Question 1" not in masked


def test_the_history_command_outlines_a_checkpoint_as_the_api_does(reviews):
    thread = talk(reviews, HumanMessage("Question"))
    stored = thread.checkpoint_set.order_by("ns", "checkpoint_id")
    printed = list(thread_report(thread)["checkpoints"])
    assert printed
    for reported, served in zip(printed, CheckpointSerializer(stored, many=True).data, strict=True):
        assert reported.keys() - served.keys() == {"values", "types", "errors"}
        assert {key: reported[key] for key in served} == served
