//! Signing in to Codex, and keeping its tokens fresh across processes.

use std::fmt;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use base64::prelude::*;
use fs2::FileExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use url::{Url, form_urlencoded};

use crate::network::{Proxies, describe, shown, small_body};
use crate::provider::{SelectError, parse_url};

const ISSUER: &str = "https://auth.openai.com";
/// The public OAuth client of Codex. It is no secret.
const CLIENT_ID: &str = "app_EMoamEEZ73f0CkXaXp7hrann";
const FORMAT: u32 = 1;
const REFRESH_MARGIN: Duration = Duration::from_secs(60);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const LOCK_TIMEOUT: Duration = Duration::from_secs(90);
const LOCK_POLL: Duration = Duration::from_millis(20);
const LOGIN_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// Why there is no usable Codex token.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AuthError {
    /// There is no token file, or the issuer no longer honours it.
    #[error("{0}; sign in with `moorline login codex`")]
    SignedOut(String),
    /// The issuer could not be reached, or failed. Trying again may work.
    #[error("the Codex sign-in service failed: {0}")]
    Issuer(String),
    /// Nobody entered the code in time.
    #[error("the code was not entered within 15 minutes")]
    TimedOut,
    /// The token file cannot be read, locked or written.
    #[error("cannot use {}: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// The token file.
        path: PathBuf,
        /// What the system said.
        #[source]
        cause: io::Error,
    },
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Tokens {
    format: u32,
    pub(crate) access_token: String,
    refresh_token: String,
    pub(crate) account_id: Option<String>,
    /// Whether these have just come from the issuer, so that refreshing again cannot help.
    #[serde(skip)]
    pub(crate) refreshed: bool,
}

impl Tokens {
    /// Takes whichever tokens an answer of the issuer has, and keeps the others.
    fn update(&mut self, answer: &Value) {
        (self.format, self.refreshed) = (FORMAT, true);
        for (token, name) in
            [(&mut self.access_token, "access_token"), (&mut self.refresh_token, "refresh_token")]
        {
            if let Some(new) = answer[name].as_str().filter(|new| !new.is_empty()) {
                new.clone_into(token);
            }
        }
        let named =
            account_of(&self.access_token).or_else(|| account_of(answer["id_token"].as_str()?));
        self.account_id = named.or(self.account_id.take());
    }

    fn is_fresh(&self) -> bool {
        let soon = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + REFRESH_MARGIN;
        let expiry = claims(&self.access_token).and_then(|claims| claims["exp"].as_u64());
        expiry.is_none_or(|expiry| expiry > soon.as_secs())
    }
}

fn claims(jwt: &str) -> Option<Value> {
    let payload = jwt.split('.').nth(1)?.trim_end_matches('=');
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload).ok()?).ok()
}

pub(crate) fn account_of(jwt: &str) -> Option<String> {
    Some(claims(jwt)?["https://api.openai.com/auth"]["chatgpt_account_id"].as_str()?.to_owned())
}

/// A Codex sign-in, kept in a file of mode 0600 that any number of processes may share.
#[derive(Clone)]
pub struct CodexAuth {
    file: PathBuf,
    issuer: Url,
    proxies: Proxies,
}

impl CodexAuth {
    /// The sign-in kept in `file`. `env` is asked for `MOORLINE_CODEX_AUTH_URL`, which replaces the
    /// issuer, and for the usual proxy variables.
    ///
    /// # Errors
    /// [`SelectError::BadUrl`] if `MOORLINE_CODEX_AUTH_URL` is not an `http://` or `https://` URL.
    pub fn from_env(
        file: impl Into<PathBuf>,
        env: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, SelectError> {
        let issuer = env("MOORLINE_CODEX_AUTH_URL").filter(|url| !url.trim().is_empty());
        let issuer = parse_url(issuer.as_deref().unwrap_or(ISSUER))?;
        Ok(Self { file: file.into(), issuer, proxies: Proxies::from_env(&env) })
    }

    /// The token file.
    pub fn file(&self) -> &Path {
        &self.file
    }

    /// Whether the file holds tokens. The issuer is not asked.
    pub fn is_signed_in(&self) -> bool {
        self.load().inspect_err(|error| tracing::debug!(%error, "not signed in")).is_ok()
    }

    /// Starts a device sign-in. Show the user its URL and code, then call [`DeviceLogin::finish`].
    ///
    /// # Errors
    /// [`AuthError::Issuer`] if the sign-in service cannot be reached or gives no code.
    pub async fn begin_login(&self) -> Result<DeviceLogin, AuthError> {
        let body = json!({"client_id": CLIENT_ID});
        let answer = accepted(self.post_json("/api/accounts/deviceauth/usercode", &body).await?)?;
        let interval = &answer["interval"];
        let seconds = interval.as_u64().or_else(|| interval.as_str()?.trim().parse().ok());
        Ok(DeviceLogin {
            auth: self.clone(),
            id: member(&answer, "device_auth_id")?.to_owned(),
            user_code: member(&answer, "user_code")?.to_owned(),
            interval: Duration::from_secs(seconds.unwrap_or(5))
                .clamp(Duration::from_millis(100), Duration::from_secs(60)),
        })
    }

    /// Tokens that have not expired and are not the access token that was `rejected`.
    pub(crate) async fn tokens(&self, rejected: Option<&str>) -> Result<Tokens, AuthError> {
        let stored = self.load()?;
        if stored.is_fresh() && rejected != Some(&stored.access_token) {
            return Ok(stored);
        }
        // Spawned, so that it finishes even if the session is aborted. Stopping between spending a refresh token and
        // saving the new one would sign the user out.
        let auth = self.clone();
        let refresh = tokio::spawn(async move { auth.refresh(&stored.access_token).await });
        refresh.await.map_err(|error| AuthError::Issuer(error.to_string()))?
    }

    async fn refresh(&self, stale: &str) -> Result<Tokens, AuthError> {
        let _lock = self.lock().await.map_err(|cause| self.file_error(cause))?;
        let mut tokens = self.load()?;
        if tokens.access_token != stale {
            return Ok(tokens);
        }
        let body = json!({
            "client_id": CLIENT_ID,
            "grant_type": "refresh_token",
            "refresh_token": tokens.refresh_token,
        });
        match self.post_json("/oauth/token", &body).await? {
            (status, answer) if status == 401 || error_code(&answer) == "invalid_grant" => {
                let why = format!("the Codex sign-in is no longer valid ({})", error_code(&answer));
                return Err(AuthError::SignedOut(why));
            }
            answer => tokens.update(&accepted(answer)?),
        }
        self.save(&tokens).map_err(|cause| self.file_error(cause))?;
        Ok(tokens)
    }

    fn url(&self, path: &str) -> String {
        format!("{}{path}", shown(&self.issuer).trim_end_matches('/'))
    }

    async fn post_json(&self, path: &str, body: &Value) -> Result<(u16, Value), AuthError> {
        self.post(path, "application/json", body.to_string()).await
    }

    async fn post(&self, path: &str, kind: &str, body: String) -> Result<(u16, Value), AuthError> {
        let client = self.proxies.client(&self.issuer).map_err(AuthError::Issuer)?;
        let request = client.post(self.url(path)).header("content-type", kind).body(body);
        let response = request.timeout(REQUEST_TIMEOUT).send().await;
        let response = response.map_err(|error| AuthError::Issuer(describe(error)))?;
        let status = response.status().as_u16();
        let body = small_body(response, REQUEST_TIMEOUT).await;
        let answer = serde_json::from_slice(&body).unwrap_or_else(|error| {
            tracing::debug!(status, %error, "the sign-in service did not answer in JSON");
            Value::Null
        });
        Ok((status, answer))
    }

    fn load(&self) -> Result<Tokens, AuthError> {
        let signed_out = |why: &str| AuthError::SignedOut(format!("{} {why}", self.file.display()));
        let bytes = fs::read(&self.file).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => {
                AuthError::SignedOut("you are not signed in to Codex".into())
            }
            _ => self.file_error(cause),
        })?;
        // The parser's own message might quote a token.
        match serde_json::from_slice::<Tokens>(&bytes) {
            Ok(tokens) if tokens.format == FORMAT => Ok(tokens),
            Ok(tokens) => Err(signed_out(&format!("has the unknown format {}", tokens.format))),
            Err(_) => Err(signed_out("is not a token file")),
        }
    }

    fn folder(&self) -> &Path {
        self.file.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
    }

    /// Locks a file beside the tokens, since theirs is replaced on each save.
    async fn lock(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.folder())?;
        let path = self.file.with_added_extension("lock");
        let lock = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match lock.try_lock_exclusive() {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if Instant::now() < deadline => sleep(LOCK_POLL).await,
                Err(_) => return Err(io::Error::other("another process keeps it locked")),
                Ok(()) => return Ok(lock),
            }
        }
    }

    fn save(&self, tokens: &Tokens) -> io::Result<()> {
        // Temporary files are created with mode 0600.
        let mut draft = tempfile::NamedTempFile::new_in(self.folder())?;
        draft.write_all(&serde_json::to_vec_pretty(tokens)?)?;
        draft.as_file().sync_all()?;
        draft.persist(&self.file)?;
        File::open(self.folder())?.sync_all()
    }

    fn file_error(&self, cause: io::Error) -> AuthError {
        AuthError::File { path: self.file.clone(), cause }
    }
}

impl fmt::Debug for CodexAuth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CodexAuth").field("file", &self.file).finish_non_exhaustive()
    }
}

/// A device sign-in that waits for the user.
pub struct DeviceLogin {
    auth: CodexAuth,
    id: String,
    user_code: String,
    interval: Duration,
}

impl DeviceLogin {
    /// The page to open.
    pub fn verification_url(&self) -> String {
        self.auth.url("/codex/device")
    }

    /// The code to enter there.
    pub fn user_code(&self) -> &str {
        &self.user_code
    }

    /// Waits up to 15 minutes for the user, then stores the tokens.
    ///
    /// # Errors
    /// [`AuthError::TimedOut`] if the code is not entered in time, [`AuthError::Issuer`] if the sign-in service fails,
    /// and [`AuthError::File`] if the tokens cannot be saved.
    pub async fn finish(self) -> Result<(), AuthError> {
        let (auth, deadline) = (&self.auth, Instant::now() + LOGIN_TIMEOUT);
        let poll = json!({"device_auth_id": self.id, "user_code": self.user_code});
        let grant = loop {
            match auth.post_json("/api/accounts/deviceauth/token", &poll).await? {
                (403 | 404, _) if Instant::now() < deadline => sleep(self.interval).await,
                (403 | 404, _) => return Err(AuthError::TimedOut),
                answer => break accepted(answer)?,
            }
        };
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "authorization_code")
            .append_pair("client_id", CLIENT_ID)
            .append_pair("code", member(&grant, "authorization_code")?)
            .append_pair("code_verifier", member(&grant, "code_verifier")?)
            .append_pair("redirect_uri", &auth.url("/deviceauth/callback"))
            .finish();
        let answer = auth.post("/oauth/token", "application/x-www-form-urlencoded", form).await?;
        let answer = accepted(answer)?;
        member(&answer, "access_token")?;
        let mut tokens = Tokens::default();
        tokens.update(&answer);
        let _lock = auth.lock().await.map_err(|cause| auth.file_error(cause))?;
        auth.save(&tokens).map_err(|cause| auth.file_error(cause))
    }
}

impl fmt::Debug for DeviceLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceLogin").field("auth", &self.auth).finish_non_exhaustive()
    }
}

fn accepted((status, answer): (u16, Value)) -> Result<Value, AuthError> {
    match status {
        200..300 if answer.is_object() => Ok(answer),
        _ => Err(AuthError::Issuer(format!("HTTP {status} ({})", error_code(&answer)))),
    }
}

fn member<'a>(answer: &'a Value, name: &str) -> Result<&'a str, AuthError> {
    answer[name].as_str().ok_or_else(|| AuthError::Issuer(format!("its answer has no {name}")))
}

/// Only a plain code is shown, since free text might echo a token.
fn error_code(answer: &Value) -> &str {
    let places = [&answer["error"]["code"], &answer["error"], &answer["code"]];
    let plain = |code: &&str| code.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    places.into_iter().filter_map(Value::as_str).find(plain).unwrap_or("no code given")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refresh_keeps_the_tokens_that_it_leaves_out() {
        let mut tokens = Tokens { account_id: Some("account".into()), ..Tokens::default() };
        tokens.update(&json!({"access_token": "a1", "refresh_token": "r1"}));
        tokens.update(&json!({"access_token": "a2", "refresh_token": null}));
        assert_eq!((&*tokens.access_token, &*tokens.refresh_token), ("a2", "r1"));
        assert_eq!(tokens.account_id.as_deref(), Some("account"));
    }
}
