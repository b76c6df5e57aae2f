from langchain_core.messages import RemoveMessage
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from tests.threads.graphs import Chat, Reader, ai, chatter, line, words


def story(reply):
    return [(row["by"]["kind"], *row["by"]["names"], row["value"]) for row in reply["results"]]


def test_a_field_lists_who_set_each_value_on_its_own_branch_only(reader):
    graph = line(one={"topic": "b"}, idle={"other": 1}, two={"topic": "c"})
    old_head = reader.run(graph, {"topic": "a"}).head_id
    config = {"configurable": {"thread_id": "t-1", "checkpoint_ns": ""} | reader.at(1)}
    reader.app.graph(graph).update_state(config, {"topic": "forked"})
    reader.sync()
    shared = [("node", "one", "b"), ("input", "a")]
    assert story(reader.get("blame", field="topic")) == [("edit", "forked"), *shared]
    old = reader.get("blame", field="topic", checkpoint_id=old_head)
    assert story(old) == [("node", "two", "c"), *shared]
    overview = reader.get("blame", checkpoint_id=old_head)
    assert story(overview)[:2] == [("node", "two", "c"), ("node", "idle", 1)]
    assert "Changed by an edit from outside current" in words(reader.page("blame", field="topic"))
    assert "Nothing had set this field" in words(reader.page("blame", field="other"))


def test_of_parallel_nodes_only_those_that_wrote_are_named(reader):
    builder = StateGraph(Chat)
    for name, update in {
        "a": {"topic": "mine", "messages": [ai("From the first", "first")]},
        "b": {"messages": [("ai", "From the second")]},
        "c": {"other": 1},
    }.items():
        builder.add_node(name, lambda state, update=update: update).add_edge(START, name)
    reader.run(builder.compile(), {"left": 0})
    assert story(reader.get("blame", field="topic")) == [("node", "a", "mine")]
    assert story(reader.get("blame", field="messages"))[0][:3] == ("node", "a", "b")
    references = [turn["reference"] for turn in reader.get("conversation")["results"]]
    writers = [story(reader.get("blame", field="messages", message=ref)) for ref in references]
    assert [[row[:-1] for row in rows] for rows in writers] == [[("node", "a")], [("node", "b")]]


def test_a_reviewers_edit_carries_their_name_and_reason(reviews):
    review = reviews.pause("transfer", risk_score=0.91)
    reviews.carry_out(review, edits={"risk_score": 0.2}, reason="Checked <b>by phone</b>")
    reader = Reader(reviews.app)
    reader.sync()
    reply = reader.get("blame", field="risk_score")
    assert story(reply) == [("person", "reviewer-1", 0.2), ("input", 0.91)]
    assert reply["results"][0]["by"]["review"] == review.pk
    shown = words(reader.page("blame", field="risk_score"))
    assert "Changed by reviewer-1" in shown and "Checked <b>by phone</b>" in shown
    assert story(reader.get("blame", field="outcome")) == [("node", "transfer_funds", "sent")]


def test_an_update_sent_with_an_answer_is_not_blamed_on_the_node(reader):
    graph = line(ask=lambda state: {"other": interrupt("Go on?")})
    reader.run(graph, {"topic": "a"})
    reader.run(graph, Command(resume="yes", update={"topic": "b"}))
    assert story(reader.get("blame", field="topic")) == [("edit", "b"), ("input", "a")]
    assert story(reader.get("blame", field="other")) == [("node", "ask", "yes")]


def test_a_message_is_followed_through_an_edit_its_undoing_and_its_removal(reader):
    def say(text, id="it"):
        return {"messages": [ai(text, id)]}

    graph = line(
        write=say("One"),
        other=say("Else", "else"),
        edit=say("Two"),
        undo=say("One"),
        more=say("More", "more"),
        forget={"messages": [RemoveMessage("it")]},
    )
    reader.run(graph, {"messages": [("user", "Hi")]})
    pages = reader.pages("blame", field="messages", message="it", limit=3)
    assert [
        [(*row["by"]["names"], row["removed"] or row["value"]["content"]) for row in page]
        for page in pages
    ] == [[("forget", True), ("undo", "One"), ("edit", "Two")], [("write", "One")]]
    assert "Removed by forget" in words(reader.page("blame", field="messages", message="it"))
    opening = reader.get("conversation")["results"][0]["reference"]
    assert story(reader.get("blame", field="messages", message=opening))[0][0] == "input"


def test_a_message_that_no_write_mentions_is_still_found(reader):
    reader.app.invoke(chatter, "t-1", {"left": 12})
    reader.app.execute("DELETE FROM writes")
    reader.sync()
    (row,) = reader.get("blame", field="messages", message="ai-8")["results"]
    assert (row["step"], row["by"]["names"]) == (5, ["talk"])
    assert "No stored write" in row["by"]["doubt"]


def test_pages_of_values_leave_nothing_out(reader):
    reader.run(chatter, {"left": 20})
    pages = reader.pages("blame", field="left")
    assert [len(page) for page in pages] == [10, 10, 1]
    assert [row["value"] for page in pages for row in page] == list(range(21))
    shown = words(reader.page("blame", field="left"))
    assert "21 versions" in shown and "Older values" in shown


def test_the_trail_leads_into_a_subgraph_and_out_again(reader):
    reader.run(line(outer=line(deep={"topic": "b"})), {"topic": "a"})
    inside = reader.get("blame", field="topic")["results"][0]["by"]["trail"]
    reply = reader.get("blame", field="topic", **inside)
    assert story(reply) == [("node", "deep", "b"), ("caller", "a")]
    outside = reply["results"][1]["by"]["trail"]
    assert story(reader.get("blame", field="topic", **outside)) == [("input", "a")]


def test_no_node_is_blamed_for_steps_that_were_not_kept(reader):
    graph = line(one={"topic": "b"}, two={"other": 1})
    reader.run(graph, {"topic": "a"}, "exit", durability="exit")
    assert story(reader.get("blame", field="topic")) == [("unknown", "one", "two", "b")]
    reader.app.invoke(graph, "pruned", {"topic": "a"})
    reader.app.execute(
        "DELETE FROM checkpoints WHERE thread_id = 'pruned'"
        " AND checkpoint_id < (SELECT max(checkpoint_id) FROM checkpoints)"
    )
    reader.sync("pruned")
    assert story(reader.get("blame", field="topic")) == [("unknown", "b")]
    assert "may have been set earlier" in words(reader.page("blame", field="topic"))
    assert "Some steps before this one are not stored" in words(reader.page("diagram"))
