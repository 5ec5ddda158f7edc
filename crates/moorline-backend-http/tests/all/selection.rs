use moorline_backend_http::{Endpoint, EndpointSettings, HttpBackend, Provider, SelectError};
use moorline_fake_provider::{FakeProvider, Reply};

use crate::support::*;

/// Takes `NAME=VALUE` words: variables in capitals, settings in lower case.
fn select(words: &str) -> Result<Endpoint, SelectError> {
    let get = |name: &str| {
        words.split(' ').find_map(|w| Some(w.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    };
    let mut settings = EndpointSettings::default();
    settings.provider = get("provider").map(|name| name.parse()).transpose()?;
    settings.base_url = get("flag");
    settings.configured_base_url = get("config");
    settings.codex_token_file = Some("tokens.json".into());
    Endpoint::select(&settings, get)
}

#[test]
fn the_provider_and_its_url() {
    let cases = [
        ("OPENAI_API_KEY=k", "https://api.openai.com/v1/responses"),
        ("OPENAI_API_KEY=k ANTHROPIC_API_KEY=", "https://api.openai.com/v1/responses"),
        ("OPENAI_API_KEY=k ANTHROPIC_API_KEY=k", "https://api.anthropic.com/v1/messages"),
        ("provider=codex", "https://chatgpt.com/backend-api/codex/responses"),
        ("OPENAI_API_KEY=k flag=http://a", "http://a/v1/chat/completions"),
        ("OPENAI_API_KEY=k OPENAI_BASE_URL=http://a/v1/", "http://a/v1/responses"),
        ("flag=http://a MOORLINE_CHAT_BASE_URL=http://b", "http://a/v1/chat/completions"),
        (
            "MOORLINE_CHAT_BASE_URL=http://a MOORLINE_BASE_URL=http://b",
            "http://a/v1/chat/completions",
        ),
        ("MOORLINE_BASE_URL=http://a/api/ config=http://b", "http://a/api/v1/chat/completions"),
        ("config=http://a/v1beta/openai", "http://a/v1beta/openai/chat/completions"),
        ("flag=http://u:p@a/v1/chat/completions?key=k", "http://a/v1/chat/completions"),
        ("provider=anthropic MOORLINE_ANTHROPIC_BASE_URL=http://a/v1", "http://a/v1/messages"),
        (
            "provider=codex MOORLINE_CODEX_BASE_URL=http://a/v1",
            "http://a/backend-api/codex/responses",
        ),
        ("ANTHROPIC_AUTH_TOKEN=t", "https://api.anthropic.com/v1/messages"),
        (
            "flag=http://a/openai/deployments/d?api-version=1",
            "http://a/openai/deployments/d/chat/completions",
        ),
        ("provider=codex flag=http://a/own/", "http://a/own/responses"),
    ];
    for (words, url) in cases {
        assert_eq!(select(words).unwrap().url(), url, "{words}");
    }
}

#[test]
fn errors_say_what_to_set() {
    let cases = [
        ("", "ANTHROPIC_API_KEY or OPENAI_API_KEY"),
        ("MOORLINE_API_KEY=k", "--base-url"),
        ("provider=chat", "MOORLINE_BASE_URL"),
        ("provider=openai ANTHROPIC_API_KEY=k", "set OPENAI_API_KEY"),
        ("provider=gpt", "chat, openai, anthropic or codex"),
        ("flag=localhost:8080", "`localhost:8080` is not an http"),
        ("OPENAI_API_KEY=a\nb", "line break"),
        ("ANTHROPIC_API_KEY=k ANTHROPIC_CUSTOM_HEADERS=hush", "`ANTHROPIC_CUSTOM_HEADERS` cannot"),
        (
            "ANTHROPIC_API_KEY=k ANTHROPIC_CUSTOM_HEADERS=content-length:1",
            "`content-length` cannot",
        ),
    ];
    for (words, advice) in cases {
        let error = select(words).unwrap_err().to_string();
        assert!(error.contains(advice), "{words}: {error}");
    }
}

#[tokio::test]
async fn a_vendor_key_goes_only_to_its_vendor() {
    let cases = [
        (Provider::Chat, "", None),
        (Provider::OpenAi, "", Some("open")),
        (Provider::Anthropic, "", Some("anth")),
        (Provider::Anthropic, "MOORLINE_API_KEY=own\n", Some("own")),
    ];
    for (provider, more, key) in cases {
        let fake = FakeProvider::start([Reply::text("ok")]).unwrap();
        let words = format!(
            "provider={provider} flag={} OPENAI_API_KEY=open ANTHROPIC_API_KEY=anth {more}",
            fake.url()
        );
        run(&HttpBackend::new(select(&words).unwrap()), prompt()).await;
        assert_eq!(fake.requests()[0].api_key(), key);
    }
}

#[tokio::test]
async fn a_vendor_s_header_variables_go_only_to_its_vendor() {
    let variables = "ANTHROPIC_AUTH_TOKEN=token ANTHROPIC_CUSTOM_HEADERS=anthropic-workspace-id:w\nX-B:b:c \
                     OPENAI_ORG_ID=org OPENAI_PROJECT_ID=project";
    let names =
        ["authorization", "anthropic-workspace-id", "x-b", "openai-organization", "openai-project"];
    let cases = [
        (Provider::Anthropic, [Some("Bearer token"), Some("w"), Some("b:c"), None, None]),
        (Provider::OpenAi, [None, None, None, Some("org"), Some("project")]),
        (Provider::Chat, [None; 5]),
    ];
    for (provider, expected) in cases {
        let fake = FakeProvider::start([Reply::text("ok")]).unwrap();
        let endpoint = select(&format!("provider={provider} flag={} {variables}", fake.url()));
        run(&HttpBackend::new(endpoint.unwrap()), prompt()).await.answer();
        let request = last_request(&fake);
        assert_eq!(names.map(|name| request.header(name)), expected, "{provider}");
    }
}

#[tokio::test]
async fn an_azure_deployment_keeps_its_version_and_takes_its_key_in_its_own_header() {
    let fake = serve([Reply::text("ok")]);
    let url = format!("{}/openai/deployments/mine?api-version=2026-01-01", fake.url());
    let endpoint = Endpoint::new(Provider::Chat, &url).unwrap().with_api_key(KEY).unwrap();
    assert_eq!(run(&HttpBackend::new(endpoint), prompt()).await.answer(), "ok");
    let request = last_request(&fake);
    assert_eq!(
        (request.query(), request.header("api-key"), request.header("authorization")),
        ("api-version=2026-01-01", Some(KEY), None)
    );
}

#[test]
fn a_header_that_cannot_be_sent_is_refused_with_the_cause() {
    for (value, cause) in [("a\nb", "control character"), ("Zoë", "outside ASCII")] {
        let endpoint = Endpoint::new(Provider::Chat, "http://127.0.0.1:1").unwrap();
        let error = endpoint.with_header("x-team", value).unwrap_err().to_string();
        assert!(error.contains("`x-team`") && error.contains(cause), "{error}");
    }
}
