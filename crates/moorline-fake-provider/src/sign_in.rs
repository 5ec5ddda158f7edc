//! The issuer of Codex tokens: device and browser sign-in, and refresh with rotation.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use base64::prelude::*;
use serde::Serialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use url::{Url, form_urlencoded};

use crate::response::Response;
use crate::{ApiError, Request};

const ACCOUNT: &str = "acct_fake";
const AUTH_CLAIM: &str = "https://api.openai.com/auth";
/// The most sign-ins that may be under way; beyond it, all are forgotten.
const MAX_PENDING: usize = 1024;

/// What a Codex sign-in yields.
#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CodexTokens {
    /// An unsigned JWT with an expiry and the account.
    pub access_token: String,
    /// Good for one refresh.
    pub refresh_token: String,
    /// An unsigned JWT like the access token.
    pub id_token: String,
    /// The account that the tokens name.
    pub account_id: String,
}

pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

#[derive(Default)]
pub(crate) struct Issuer {
    /// Whether the refresh token of each grant was spent. A grant's serial is its position.
    spent: Vec<bool>,
    /// Access tokens with a lower serial are refused.
    revoked_below: usize,
    started: usize,
    /// Whether each device sign-in has been told once that it is pending.
    devices: HashMap<String, bool>,
    /// The PKCE challenge behind each authorization code.
    codes: HashMap<String, String>,
}

impl Issuer {
    pub(crate) fn issue(&mut self, lifetime: Duration) -> CodexTokens {
        let serial = self.spent.len();
        self.spent.push(false);
        let jwt = |purpose: &str| {
            let claims = json!({
                "exp": now().saturating_add(lifetime.as_secs()),
                "token_use": purpose,
                "serial": serial,
                AUTH_CLAIM: {"chatgpt_account_id": ACCOUNT, "chatgpt_plan_type": "plus"},
            });
            let parts = [r#"{"alg":"none","typ":"JWT"}"#, &claims.to_string(), "unsigned"];
            parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".")
        };
        CodexTokens {
            access_token: jwt("access"),
            refresh_token: format!("fake-refresh-{serial}"),
            id_token: jwt("id"),
            account_id: ACCOUNT.into(),
        }
    }

    pub(crate) fn revoke_access_tokens(&mut self) {
        self.revoked_below = self.spent.len();
    }

    /// Checks the credentials of a request to the Codex root. A token that is no JWT passes.
    pub(crate) fn admit(&self, request: &Request) -> Result<(), ApiError> {
        let refuse = |why: &str| Err(ApiError::auth().message(why));
        let Some(token) = request.api_key() else { return refuse("A bearer token is required.") };
        let payload = token.split('.').nth(1).and_then(|p| BASE64_URL_SAFE_NO_PAD.decode(p).ok());
        let claims: Value =
            payload.and_then(|p| serde_json::from_slice(&p).ok()).unwrap_or_default();
        let account = claims[AUTH_CLAIM]["chatgpt_account_id"].as_str();
        if claims["exp"].as_u64().is_some_and(|expiry| expiry <= now()) {
            refuse("The access token has expired.")
        } else if claims["serial"].as_u64().is_some_and(|n| n < self.revoked_below as u64) {
            refuse("The access token was revoked.")
        } else if account.is_some() && account != request.header("chatgpt-account-id") {
            refuse("ChatGPT-Account-Id does not name the token's account.")
        } else {
            Ok(())
        }
    }

    pub(crate) fn answer(&mut self, request: &Request, lifetime: Duration) -> Response {
        let form = [request.query().as_bytes(), request.body()].map(form_urlencoded::parse);
        let fields = match request.json() {
            Value::Null => form.into_iter().flatten().collect(),
            json => json.clone(),
        };
        let field = |name: &str| fields[name].as_str().unwrap_or_default();
        if self.devices.len() + self.codes.len() >= MAX_PENDING {
            self.devices.clear();
            self.codes.clear();
        }
        match (request.path(), field("grant_type")) {
            ("/api/accounts/deviceauth/token", _) => self.poll(field("device_auth_id")),
            _ if field("client_id").is_empty() => refusal(400, "missing_client_id"),
            ("/api/accounts/deviceauth/usercode", _) => {
                let id = self.fresh("device");
                self.devices.insert(id.clone(), false);
                let body = json!({"device_auth_id": id, "user_code": "FAKE-CODE", "interval": "0"});
                Response::json(200, &body)
            }
            ("/oauth/authorize", _) => match Url::parse(field("redirect_uri")) {
                Ok(mut back) if field("code_challenge_method") == "S256" => {
                    let code = self.grant_code(field("code_challenge").into());
                    back.query_pairs_mut()
                        .extend_pairs([("code", &*code), ("state", field("state"))]);
                    Response::bytes(302, Vec::new()).header("location", back)
                }
                _ => refusal(400, "invalid_request"),
            },
            (_, "authorization_code") => match self.codes.remove(field("code")) {
                Some(owed) if owed == challenge(field("code_verifier")) => self.grant(lifetime),
                _ => refusal(400, "invalid_grant"),
            },
            (_, "refresh_token") => self.refresh(field("refresh_token"), lifetime),
            _ => refusal(400, "unsupported_grant_type"),
        }
    }

    /// The user is taken to approve between the first poll and the second.
    fn poll(&mut self, device: &str) -> Response {
        match self.devices.remove(device) {
            None => refusal(400, "unknown_device_auth_id"),
            Some(false) => {
                self.devices.insert(device.into(), true);
                refusal(403, "authorization_pending")
            }
            Some(true) => {
                let verifier = self.fresh("verifier");
                let body = json!({
                    "authorization_code": self.grant_code(challenge(&verifier)),
                    "code_challenge": challenge(&verifier),
                    "code_verifier": verifier,
                });
                Response::json(200, &body)
            }
        }
    }

    fn refresh(&mut self, token: &str, lifetime: Duration) -> Response {
        let serial = token.strip_prefix("fake-refresh-").and_then(|n| n.parse::<usize>().ok());
        let Some(serial) = serial else { return refusal(400, "invalid_grant") };
        match self.spent.get_mut(serial) {
            None => refusal(401, "refresh_token_invalidated"),
            Some(true) => refusal(401, "refresh_token_reused"),
            Some(is_spent) => {
                *is_spent = true;
                self.grant(lifetime)
            }
        }
    }

    fn grant(&mut self, lifetime: Duration) -> Response {
        let CodexTokens { access_token, refresh_token, id_token, .. } = self.issue(lifetime);
        let body = json!({
            "access_token": access_token,
            "refresh_token": refresh_token,
            "id_token": id_token,
            "token_type": "Bearer",
            "expires_in": lifetime.as_secs(),
        });
        Response::json(200, &body)
    }

    fn grant_code(&mut self, challenge: String) -> String {
        let code = self.fresh("code");
        self.codes.insert(code.clone(), challenge);
        code
    }

    fn fresh(&mut self, kind: &str) -> String {
        self.started += 1;
        format!("fake-{kind}-{}", self.started)
    }
}

fn challenge(verifier: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(verifier))
}

fn refusal(status: u16, code: &str) -> Response {
    Response::json(status, &json!({"error": {"code": code, "message": code.replace('_', " ")}}))
}
