//! Entry points for the fuzz target. They are no part of the API.

use hyper::{Method, Uri};
use tokio::sync::mpsc;

use crate::{
    Api, Spent, Traffic, Upstream,
    mask::Mask,
    meter::Meter,
    route::{Route, Wire},
};

/// The key that [`mask`] hides.
pub const KEY: &str = "sk-a/bcdef";
/// The upstream of [`upstream_urls`].
pub const BASE: &str = "http://127.0.0.1:1/base/";

/// What each wire counts of a reply that comes in chunks of this size.
pub fn meter(reply: &[u8], chunk_size: usize) -> [Option<Spent>; 4] {
    [Wire::Messages, Wire::Responses, Wire::Chat, Wire::Gemini].map(|wire| {
        let (sender, mut traffic) = mpsc::channel(1);
        let mut meter = Meter::new(wire, None, sender.try_reserve_owned().ok()?);
        meter.note_success();
        for chunk in reply.chunks(chunk_size) {
            meter.read(chunk);
        }
        drop(meter);
        match traffic.try_recv() {
            Ok(Traffic::Spent(spent)) => Some(spent),
            _ => None,
        }
    })
}

/// An error's body, which comes in chunks of this size, as the agent gets it.
pub fn mask(body: &[u8], chunk_size: usize) -> Vec<u8> {
    let Some(mut mask) = Mask::new(KEY) else { return body.into() };
    let mut masked = Vec::from_iter(body.chunks(chunk_size).flat_map(|chunk| mask.push(chunk)));
    masked.extend(mask.finish());
    masked
}

/// Where a GET and a POST of this target would be sent, if they are admitted.
pub fn upstream_urls(target: &[u8]) -> Vec<String> {
    let Ok(uri) = Uri::try_from(target) else { return Vec::new() };
    let url_for = |method| {
        let route = Route::of(method, uri.path(), Api::OpenAi)?;
        let upstream = Upstream::new(route.api, BASE).ok()?;
        Some(upstream.url(uri.path(), uri.query().unwrap_or_default()).into())
    };
    [Method::GET, Method::POST].iter().filter_map(url_for).collect()
}
