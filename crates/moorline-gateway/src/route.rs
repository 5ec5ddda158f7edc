//! Which requests are relayed. A path is matched as it was sent, and is never decoded.

use hyper::Method;

use crate::Api;

/// The form of a reply that reports usage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wire {
    Messages,
    Responses,
    Chat,
    Gemini,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Route<'a> {
    pub(crate) api: Api,
    /// `None` for a request that costs no tokens.
    pub(crate) wire: Option<Wire>,
    /// The model, where the path names it.
    pub(crate) model: Option<&'a str>,
}

impl<'a> Route<'a> {
    /// All three APIs list models at `/v1/models`, which then belongs to `caller`.
    pub(crate) fn of(method: &Method, path: &'a str, caller: Api) -> Option<Self> {
        let route = |api, wire| Some(Self { api, wire, model: None });
        let segments: Vec<_> = path.strip_prefix('/')?.split('/').collect();
        match (method.as_str(), segments.as_slice()) {
            ("POST", ["v1", "messages"]) => route(Api::Anthropic, Some(Wire::Messages)),
            ("POST", ["v1", "messages", "count_tokens"]) => route(Api::Anthropic, None),
            ("POST", ["v1", "responses"] | ["v1", "responses", "compact"]) => {
                route(Api::OpenAi, Some(Wire::Responses))
            }
            ("POST", ["v1", "chat", "completions"]) => route(Api::OpenAi, Some(Wire::Chat)),
            ("POST", ["v1" | "v1beta", "models", call]) => {
                let (model, action) = call.split_once(':').filter(|(model, _)| is_name(model))?;
                let wire = match action {
                    "generateContent" | "streamGenerateContent" | "embedContent" => {
                        Some(Wire::Gemini)
                    }
                    "countTokens" => None,
                    _ => return None,
                };
                Some(Self { api: Api::Gemini, wire, model: Some(model) })
            }
            ("GET", ["v1", "models"]) => route(caller, None),
            ("GET", ["v1", "models", model]) if is_name(model) => route(caller, None),
            ("GET", ["v1beta", "models"]) => route(Api::Gemini, None),
            ("GET", ["v1beta", "models", model]) if is_name(model) => route(Api::Gemini, None),
            _ => None,
        }
    }
}

/// Whether a model's name has nothing that a server could read as a step to another path.
fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._@".contains(&byte))
        && !name.contains("..")
}
