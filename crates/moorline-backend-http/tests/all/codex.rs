use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use moorline_backend::{EventKind, Trouble};
use moorline_backend_http::{CodexAuth, Endpoint, HttpBackend, Provider};
use moorline_fake_provider::{ApiError, FakeProvider, Reply, Script};
use serde_json::json;

use crate::support::*;

fn answering(reply: Reply) -> FakeProvider {
    FakeProvider::start(Script::new().default_reply(reply)).unwrap()
}

fn auth(fake: &FakeProvider, file: &Path) -> CodexAuth {
    CodexAuth::from_env(file, |name| (name == "MOORLINE_CODEX_AUTH_URL").then(|| fake.url()))
        .unwrap()
}

/// Each call shares nothing with the others but the file, like a process of its own.
async fn turn(fake: &FakeProvider, file: &Path) -> Turn {
    let endpoint =
        Endpoint::new(Provider::Codex, &fake.url()).unwrap().with_codex_auth(auth(fake, file));
    run(&HttpBackend::new(endpoint).with_retry(quick_retries()), prompt()).await
}

fn refreshes(fake: &FakeProvider) -> usize {
    fake.requests().iter().filter(|request| request.json()["grant_type"] == "refresh_token").count()
}

fn store_tokens(fake: &FakeProvider, file: &Path, lifetime: Duration) {
    let mut tokens = json!(fake.issue_codex_tokens(lifetime));
    tokens["format"] = 1.into();
    std::fs::write(file, tokens.to_string()).unwrap();
}

#[tokio::test]
async fn device_sign_in_stores_private_tokens_that_outlive_a_revocation() {
    let (fake, folder) = (answering(Reply::text("ok")), tempfile::tempdir().unwrap());
    let file = folder.path().join("new/codex.json");
    let signed_out = turn(&fake, &file).await.result;
    assert!(signed_out.trouble == Some(Trouble::Auth) && signed_out.text.contains("login codex"));

    let login = auth(&fake, &file).begin_login().await.unwrap();
    assert_eq!(
        (login.user_code(), login.verification_url()),
        ("FAKE-CODE", fake.url() + "/codex/device")
    );
    login.finish().await.unwrap();
    assert!(auth(&fake, &file).is_signed_in());
    assert_eq!((turn(&fake, &file).await.answer(), refreshes(&fake)), ("ok", 0));

    fake.revoke_codex_access_tokens();
    assert_eq!((turn(&fake, &file).await.answer(), refreshes(&fake)), ("ok", 1));
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn ten_clients_at_once_spend_one_refresh_token_once() {
    let (fake, file) = (answering(Reply::text("ok")), tempfile::tempdir().unwrap());
    let file = file.path().join("codex.json");
    store_tokens(&fake, &file, Duration::ZERO);
    let turns = futures_util::future::join_all((0..10).map(|_| turn(&fake, &file))).await;
    assert!(turns.iter().all(|turn| turn.answer() == "ok"));
    assert_eq!(refreshes(&fake), 1);
}

#[tokio::test]
async fn a_sign_in_that_cannot_be_mended_pauses_and_says_how_to_mend_it() {
    let (fake, folder) = (answering(Reply::error(ApiError::auth())), tempfile::tempdir().unwrap());
    let file = folder.path().join("codex.json");
    store_tokens(&fake, &file, Duration::from_secs(3600));
    let spent = std::fs::read(&file).unwrap();
    let cases: [(&[u8], &str); 5] = [
        (&spent, "HTTP 401"),
        (&spent, "refresh_token_reused"),
        (br#"{"format": 1, "access_token": "a", "refresh_token": "unknown"}"#, "invalid_grant"),
        (b"{", "not a token file"),
        (br#"{"format": 2, "access_token": "", "refresh_token": ""}"#, "format 2"),
    ];
    for (content, cause) in cases {
        std::fs::write(&file, content).unwrap();
        let result = turn(&fake, &file).await.result;
        assert_eq!(result.trouble, Some(Trouble::Auth));
        assert!(result.text.contains(cause) && result.text.contains("login codex"), "{result:?}");
    }
    assert_eq!(refreshes(&fake), 3);
}

#[tokio::test]
async fn the_model_is_the_first_that_the_account_has_and_the_list_is_asked_for_once() {
    let fake = serve(vec![Reply::text("ok"); 2]);
    let backend = backend(&fake, Provider::Codex);
    for _ in 0..2 {
        let turn = run(&backend, prompt()).await;
        assert!(
            matches!(&turn.events[0], EventKind::Init { model: Some(m), .. } if m == "fake-model")
        );
    }
    let paths: Vec<_> =
        fake.requests().iter().map(|r| r.path().rsplit('/').next().unwrap().to_owned()).collect();
    assert_eq!(paths, ["models", "responses", "responses"]);
    assert_eq!(last_request(&fake).conversation().model, "fake-model");
}

#[tokio::test]
async fn a_lite_model_gets_its_tools_and_instructions_as_input() {
    let fake =
        serve([Reply::tool_calls([call("look", "a")]).with_reasoning("why"), Reply::text("ok")]);
    let spec = prompt().with_model("fake-lite-model").with_tools(Tools::new());
    assert_eq!(run(&backend(&fake, Provider::Codex), spec).await.answer(), "ok");
    let request = last_request(&fake);
    let seen = request.conversation();
    assert!(seen.tools.len() == 3 && seen.system.contains("/project"));
}

#[tokio::test]
async fn a_retired_model_is_refused_with_the_names_of_those_on_offer() {
    let fake = serve([Reply::json(400, json!({"detail": "The 'gpt-5.5' model is not supported"}))]);
    let result = run(&backend(&fake, Provider::Codex), prompt().with_model("gpt-5.5")).await.result;
    assert!(result.text.ends_with("on offer are: fake-model, fake-lite-model"), "{result:?}");
}

#[tokio::test]
async fn a_usage_limit_says_when_it_ends() {
    let fake = serve([Reply::error(ApiError::quota())]);
    let result = run(&backend(&fake, Provider::Codex), prompt()).await.result;
    assert!(result.text.contains("the limit resets in"), "{result:?}");
}
