//! Signatures and encrypted reasoning: issuing them, and knowing them when they come back.

use std::collections::{BTreeMap, VecDeque};

use base64::prelude::*;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

const MAX_OWED: usize = 65_536;
const MAX_RAW_REPLIES: usize = 1024;

/// What a Chat Completions client must send back along with a call.
#[derive(Clone)]
pub(crate) struct MustSendBack {
    pub(crate) reasoning: Option<String>,
    pub(crate) signature: Option<String>,
}

/// Issues signatures and checks them. A signature is a digest of the port and the text, so it takes no memory, another
/// server refuses it, and a server restarted on the same port still accepts it.
pub(crate) struct Seals {
    port: u16,
    owed: Mutex<BTreeMap<String, MustSendBack>>,
    raw_replies: Mutex<VecDeque<String>>,
}

impl Seals {
    pub(crate) fn new(port: u16) -> Self {
        Self { port, owed: Mutex::default(), raw_replies: Mutex::default() }
    }

    pub(crate) fn sign(&self, text: &str) -> String {
        let digest = Sha256::new().chain_update(self.port.to_be_bytes()).chain_update(text);
        BASE64_STANDARD.encode(digest.finalize())
    }

    pub(crate) fn signed(&self, text: &str, signature: &str) -> bool {
        signature == self.sign(text) || self.sent_raw(signature)
    }

    /// A token that can be checked with nothing beside it, since clients may drop an item's id.
    pub(crate) fn token(&self, id: &str) -> String {
        BASE64_STANDARD.encode(format!("{id} {}", self.sign(id)))
    }

    pub(crate) fn issued(&self, token: &str) -> bool {
        let text = BASE64_STANDARD.decode(token).ok().and_then(|b| String::from_utf8(b).ok());
        let parts = text.as_deref().and_then(|text| text.rsplit_once(' '));
        parts.is_some_and(|(id, signature)| signature == self.sign(id)) || self.sent_raw(token)
    }

    /// Signatures in a raw or replayed reply count as issued too.
    pub(crate) fn note_raw(&self, body: &[u8]) {
        let body = String::from_utf8_lossy(body);
        if ["ignature", "encrypted_content", "redacted_thinking"].iter().any(|w| body.contains(w)) {
            let mut replies = self.raw_replies.lock();
            if replies.len() == MAX_RAW_REPLIES {
                replies.pop_front();
            }
            replies.push_back(body.into_owned());
        }
    }

    fn sent_raw(&self, signature: &str) -> bool {
        let quoted = format!("\"{signature}\"");
        !signature.is_empty() && self.raw_replies.lock().iter().any(|body| body.contains(&quoted))
    }

    pub(crate) fn owe(&self, call_id: String, owed: MustSendBack) {
        let mut all = self.owed.lock();
        if all.len() == MAX_OWED {
            all.pop_first();
        }
        all.insert(call_id, owed);
    }

    pub(crate) fn owed(&self, call_id: &str) -> Option<MustSendBack> {
        self.owed.lock().get(call_id).cloned()
    }
}
