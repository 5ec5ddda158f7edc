use std::time::Duration;

use moorline_fake_provider::{FakeProvider, Reply, Script, Wire};
use serde_json::json;

use crate::client::*;

fn status_with(fake: &FakeProvider, token: &str, account: &str) -> u16 {
    let headers = format!("authorization: Bearer {token}\r\nchatgpt-account-id: {account}\r\n");
    let body = prompt(Wire::Codex, "hi");
    send(fake.address(), line(Wire::Codex, &body), &headers, &body.to_string()).status
}

#[test]
fn tokens_expire_rotate_and_can_be_revoked() {
    let fake = FakeProvider::start(Script::new().default_reply(Reply::text("ok"))).unwrap();
    let old = fake.issue_codex_tokens(Duration::ZERO);
    assert_eq!(status_with(&fake, &old.access_token, &old.account_id), 401);

    let body = json!({"client_id": "c", "grant_type": "refresh_token", "refresh_token": old.refresh_token});
    let [new, reused] =
        [(); 2].map(|()| send(fake.address(), "POST /oauth/token", "", &body.to_string()));
    assert_eq!(
        (reused.status, &reused.json()["error"]["code"]),
        (401, &json!("refresh_token_reused"))
    );
    let token = new.json()["access_token"].as_str().unwrap().to_owned();
    assert_eq!(status_with(&fake, &token, &old.account_id), 200);
    assert_eq!(status_with(&fake, &token, "another"), 401);
    fake.revoke_codex_access_tokens();
    assert_eq!(status_with(&fake, &token, &old.account_id), 401);
}

#[test]
fn browser_sign_in_checks_the_pkce_verifier() {
    // The example pair of RFC 7636, appendix B.
    let challenge = "E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM";
    let fake = FakeProvider::start([]).unwrap();
    for (verifier, status) in [("dBjftJeZ4CVP-mB92K27uhbUJU1p1r_wW1gFWFOEjXk", 200), ("wrong", 400)]
    {
        let line = format!(
            "GET /oauth/authorize?client_id=c&state=s&code_challenge_method=S256\
             &code_challenge={challenge}&redirect_uri={}/back",
            fake.url()
        );
        let redirect = send(fake.address(), &line, "", "");
        let query = redirect.header("location").unwrap().split_once('?').unwrap().1;
        assert!(query.ends_with("&state=s"));
        let form =
            format!("client_id=c&grant_type=authorization_code&code_verifier={verifier}&{query}");
        assert_eq!(send(fake.address(), "POST /oauth/token", "", &form).status, status);
    }
}
