//! What a thinking block's signature covers on the models that tie it to its conversation: the
//! system prompt, the tools and the messages before it, and the thinking block that it followed.

use base64::prelude::*;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{generation, list, text};
use crate::seal::Seals;

const FIRST_BINDING_GENERATION: (u32, u32) = (5, 0);
/// Claude Code opens its system prompt with this, which the API takes out before the model sees it.
const BILLING_BLOCK: &str = "x-anthropic-billing-header";

/// The part of a request that has been read so far.
#[derive(Clone)]
struct Prefix {
    content: Sha256,
    /// Stands for the latest thinking block.
    previous: Option<String>,
}

impl Prefix {
    fn opening(body: &Value) -> Self {
        let mut prefix = Self { content: Sha256::new(), previous: None };
        prefix.add_content(&body["system"]);
        feed(&mut prefix.content, &body["tools"]);
        prefix
    }

    fn add_message(&mut self, message: &Value) {
        self.content.update(text(&message["role"]));
        self.add_content(&message["content"]);
    }

    fn add_content(&mut self, content: &Value) {
        if content.is_string() {
            feed(&mut self.content, content);
        }
        for block in list(content) {
            match text(&block["type"]) {
                "thinking" => {
                    self.previous = Some(short(Sha256::new_with_prefix(text(&block["signature"]))))
                }
                "redacted_thinking" => {}
                "text" if text(&block["text"]).starts_with(BILLING_BLOCK) => {}
                "text" => feed(&mut self.content, &block["text"]),
                _ => feed(&mut self.content, block),
            }
        }
    }
}

/// Cache markers move from request to request, and the order of members means nothing.
fn feed(digest: &mut Sha256, value: &Value) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| feed(digest, item)),
        Value::Object(members) => {
            let mut members: Vec<_> =
                members.iter().filter(|(name, _)| *name != "cache_control").collect();
            members.sort_by_key(|(name, _)| *name);
            for (name, member) in members {
                digest.update(name);
                feed(digest, member);
            }
        }
        Value::String(text) => digest.update(text),
        scalar => digest.update(scalar.to_string()),
    }
    digest.update([0]);
}

fn short(digest: Sha256) -> String {
    BASE64_STANDARD.encode(&digest.finalize()[..9])
}

fn binds(body: &Value) -> bool {
    generation(text(&body["model"]), "claude") >= Some(FIRST_BINDING_GENERATION)
}

/// The signature for `thinking` in the reply to this request.
pub(super) fn sign(body: &Value, thinking: &str, seals: &Seals) -> String {
    if !binds(body) {
        return seals.sign(thinking);
    }
    let mut prefix = Prefix::opening(body);
    for message in list(&body["messages"]) {
        prefix.add_message(message);
    }
    let Prefix { content, previous } = prefix;
    format!("{}.{}.{}", seals.sign(thinking), short(content), previous.unwrap_or_default())
}

/// The oldest thinking blocks may be left out, but none from between two others.
pub(super) fn check(body: &Value) -> Result<(), String> {
    let drops = body["thinking"]["block_binding"]["prefix_mismatch_behavior"] == "drop_block";
    if drops || !binds(body) {
        return Ok(());
    }
    let mut prefix = Prefix::opening(body);
    for (index, message) in list(&body["messages"]).iter().enumerate() {
        for block in list(&message["content"]).iter().filter(|block| block["type"] == "thinking") {
            let parts: Vec<_> = text(&block["signature"]).split('.').collect();
            let [_, content, previous] = parts[..] else { continue };
            if content != short(prefix.content.clone())
                || prefix.previous.as_ref().is_some_and(|seen| seen != previous)
            {
                return Err(format!(
                    "messages.{index}.content.0: Invalid `signature` in `thinking` block. The block \
                     is bound to a different conversation."
                ));
            }
        }
        prefix.add_message(message);
    }
    Ok(())
}
