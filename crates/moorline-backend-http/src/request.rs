//! From a transcript to the bytes of a request. Each entry is encoded once.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};

use base64::prelude::*;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::compaction;
use crate::gauge::{FRAME_WEIGHT, IMAGE_WEIGHT};
use crate::reply::ModelReply;
use crate::transcript::{Entry, Transcript, result_weight};
use crate::wire::{EncodedMessages, Preamble, RequestOptions, WireVariant, is_claude};

const DIGEST_BYTES: usize = 12;

pub(crate) struct Request {
    pub(crate) body: String,
    pub(crate) weight: u64,
    /// To keep with the reply; see [`RequestBuilder::with_valid_seals`].
    pub(crate) prefix: Option<String>,
}

pub(crate) struct RequestBuilder {
    variant: WireVariant,
    preamble: Preamble,
    /// Fed with the system prompt and the tools, for a model that ties its reasoning to them.
    opening_digest: Option<Sha256>,
    /// Fed with the system prompt.
    opening_cache_key: DefaultHasher,
    encoded: Option<Encoded>,
}

/// The entries so far of one revision of a transcript.
struct Encoded {
    revision: u64,
    items: EncodedMessages,
    weights: Vec<usize>,
    digest: Option<Sha256>,
    cache_key: Option<u64>,
}

impl RequestBuilder {
    pub(crate) fn new(variant: WireVariant, options: RequestOptions) -> Self {
        let opening_digest = is_claude(options.model).then(|| {
            let tools = options.tools.iter().map(|t| (&t.name, &t.description, &t.parameters));
            let opening = json!([options.system, tools.collect::<Vec<_>>()]);
            Sha256::new().chain_update(opening.to_string())
        });
        let mut opening_cache_key = DefaultHasher::new();
        options.system.hash(&mut opening_cache_key);
        let preamble = Preamble::new(variant, options);
        Self { variant, preamble, opening_digest, opening_cache_key, encoded: None }
    }

    pub(crate) fn variant(&self) -> WireVariant {
        self.variant
    }

    /// The weight of all but the messages.
    pub(crate) fn preamble_weight(&self) -> usize {
        self.preamble.len()
    }

    /// The weight of each entry of the transcript that [`build`](Self::build) was last given.
    pub(crate) fn weights(&self) -> &[usize] {
        self.encoded.as_ref().map_or(&[], |encoded| &encoded.weights)
    }

    /// Every call must be given the same transcript, as it grows.
    pub(crate) fn build(&mut self, transcript: &Transcript) -> Request {
        let current = self.encoded.take().filter(|e| e.revision == transcript.revision());
        let mut encoded = current.unwrap_or_else(|| Encoded {
            revision: transcript.revision(),
            items: EncodedMessages::default(),
            weights: Vec::new(),
            digest: self.opening_digest.clone(),
            cache_key: None,
        });
        for entry in &transcript.entries()[encoded.weights.len()..] {
            self.add(entry, &mut encoded);
        }
        let encoded = self.encoded.insert(encoded);
        Request {
            body: self.preamble.body(&encoded.items, encoded.cache_key),
            weight: (self.preamble.len() + encoded.weights.iter().sum::<usize>()) as u64,
            prefix: encoded.prefix(),
        }
    }

    fn add(&self, entry: &Entry, encoded: &mut Encoded) {
        let (variant, before) = (self.variant, encoded.items.as_str().len());
        match entry {
            Entry::User(message) => variant.encode_user(message, &mut encoded.items),
            Entry::Summary(summary) => {
                variant.encode_user(&compaction::as_message(summary), &mut encoded.items);
            }
            Entry::Step(reply, outputs) => {
                let reply = self.with_valid_seals(reply, encoded);
                variant.encode_step(&reply, outputs, &mut encoded.items);
            }
        }
        let added = &encoded.items.as_str()[before..];
        if let Some(digest) = &mut encoded.digest {
            digest.update(added);
        }
        // The cache key is a hash of the system prompt and the first message, since a conversation outlives any session
        // or task id.
        encoded.cache_key.get_or_insert_with(|| {
            let mut key = self.opening_cache_key.clone();
            added.hash(&mut key);
            key.finish()
        });
        encoded.weights.push(weight(entry));
    }

    /// Claude's signature covers the system prompt, the tools and every earlier message, so its
    /// reasoning goes back only after the very bytes that it first came after.
    fn with_valid_seals<'a>(&self, reply: &'a ModelReply, so_far: &Encoded) -> Cow<'a, ModelReply> {
        let mut reply = Cow::Borrowed(reply);
        if reply.has_seals() && reply.wire != Some(self.variant.wire) {
            reply.to_mut().remove_seals();
        } else if reply.has_seals() && reply.prefix != so_far.prefix() {
            reply.to_mut().remove_signatures();
        }
        reply
    }
}

impl Encoded {
    fn prefix(&self) -> Option<String> {
        let digest = self.digest.clone()?.finalize();
        Some(BASE64_STANDARD.encode(&digest[..DIGEST_BYTES]))
    }
}

/// The entry's share of the context, in bytes. Reasoning is left out, since servers differ on whether it stays in the
/// context.
fn weight(entry: &Entry) -> usize {
    FRAME_WEIGHT
        + match entry {
            Entry::User(message) => message.text.len() + message.images.len() * IMAGE_WEIGHT,
            Entry::Summary(summary) => compaction::as_message(summary).text.len(),
            Entry::Step(reply, _) if !reply.goes_back() => 0,
            Entry::Step(reply, outputs) => {
                let calls = reply.calls().zip(outputs).map(|(call, output)| {
                    2 * FRAME_WEIGHT + call.arguments.to_string().len() + result_weight(output)
                });
                reply.text().len() + calls.sum::<usize>()
            }
        }
}
