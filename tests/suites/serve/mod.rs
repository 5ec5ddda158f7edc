//! `moorline serve` and `moorline canary`.

mod a2a;
mod canaries;
mod deleted_data;
mod durability;
mod guards;
mod limits;
mod mcp;
mod official;
mod parked;
mod steering;

use moorline_e2e::scene::Scene;
use moorline_fake_provider::{FakeProvider, Reply, Request, Role};
use serde_json::{Value, json};

/// A model that answers with all that the user has said in the conversation. Told to `hold`, it waits at that gate.
pub(crate) fn parrot() -> Scene {
    let answer = |request: &Request| {
        let said =
            request.conversation().messages.iter().filter(|message| message.role == Role::User);
        let reply = Reply::chunks([
            "heard: ".to_owned(),
            said.map(|message| &message.text[..]).collect::<Vec<_>>().join(", "),
        ]);
        if request.conversation().user_text().contains("hold") {
            reply.gated_at("hold", 2)
        } else {
            reply
        }
    };
    Scene::with(FakeProvider::builder().handler(answer).expect_no_refusals().start().unwrap())
}

pub(crate) fn without_waiting(mut params: Value) -> Value {
    params["configuration"]["blocking"] = json!(false);
    params
}

pub(crate) fn to_task(mut params: Value, task: &Value) -> Value {
    params["message"]["taskId"] = task["id"].clone();
    params
}
