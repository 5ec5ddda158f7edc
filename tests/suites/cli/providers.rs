//! Reaching a provider as a hosted one is reached, and keeping to what it takes.

use std::{sync::Arc, time::Duration};

use moorline_e2e::scene::{Json, KEY, Scene};
use moorline_fake_provider::{FakeProvider, Reply, Usage, Wire};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    runtime::Runtime,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::ring, pki_types::PrivateKeyDer},
};

use super::{call, echo_scene, of_type, shell};

/// Only the proxy knows where this is.
const HOST: &str = "provider.test";

/// Puts TLS in front of the scene's provider, after a `CONNECT` to [`HOST`] if there is one. Gives its address, and
/// writes its certificate to `../root.pem`.
fn front(runtime: &Runtime, scene: &Scene) -> String {
    let identity = rcgen::generate_simple_self_signed([HOST.into(), "127.0.0.1".into()]).unwrap();
    scene.write("../root.pem", identity.cert.pem());
    let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    #[allow(deprecated, reason = "ring builds in seconds and needs no cmake")]
    let config = ServerConfig::builder_with_provider(Arc::new(ring::default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key);
    let (tls, provider) = (TlsAcceptor::from(Arc::new(config.unwrap())), scene.fake.address());
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let relay = move |client: TcpStream, tls: TlsAcceptor| async move {
        let mut client = BufReader::new(client);
        if client.fill_buf().await?.starts_with(b"C") {
            let mut head = String::new();
            while client.read_line(&mut head).await? > 2 {}
            assert!(head.starts_with(&format!("CONNECT {HOST}:443 ")) && !head.contains(KEY));
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        }
        let (mut client, mut provider) =
            (tls.accept(client).await?, TcpStream::connect(provider).await?);
        tokio::io::copy_bidirectional(&mut client, &mut provider).await
    };
    runtime.spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, tls.clone()));
        }
    });
    address
}

#[test]
fn a_provider_is_reached_over_tls_only_if_its_certificate_is_trusted() {
    let (runtime, mut scene) = (Runtime::new().unwrap(), echo_scene());
    let url = format!("https://{}", front(&runtime, &scene));
    let paused = scene.json(&["spawn", "go", "--base-url", &url, "--max-retries", "0"], 1);
    assert!(
        paused.has(json!({"state": "paused"})).text("error").contains("certificate"),
        "{paused}"
    );
    assert!(scene.fake.requests().is_empty());

    scene.set_env("SSL_CERT_FILE", scene.path("root.pem"));
    scene.json(&["wait", &paused.text("task")], 0).has(json!({"result": "re: go"}));
}

#[test]
fn a_provider_is_reached_through_the_proxy_that_the_environment_names() {
    let (runtime, mut scene) = (Runtime::new().unwrap(), echo_scene());
    scene.set_env("HTTPS_PROXY", format!("http://{}", front(&runtime, &scene)));
    scene.set_env("SSL_CERT_FILE", scene.path("root.pem"));
    let url = format!("https://{HOST}");
    scene.json(&["spawn", "go", "--base-url", &url], 0).has(json!({"result": "re: go"}));
    assert_eq!(scene.fake.model_requests()[0].header("host"), Some(HOST));
}

#[test]
fn ten_processes_at_once_spend_one_refresh_token_once() {
    let mut scene = echo_scene();
    scene.set_env("MOORLINE_API_KEY", "");
    scene.set_env("MOORLINE_CODEX_AUTH_URL", scene.fake.url());
    let mut expired = json!(scene.fake.issue_codex_tokens(Duration::ZERO));
    expired["format"] = 1.into();
    scene.write("../data/codex-auth.json", expired.to_string());

    let url = scene.fake.base_url(Wire::Codex);
    let spawn = || {
        scene.start(&mut scene.moorline(&[
            "spawn",
            "go",
            "--provider",
            "codex",
            "--base-url",
            &url,
        ]))
    };
    for running in [(); 10].map(|()| spawn()) {
        assert_eq!(running.finish().exited(0).stdout, "re: go\n");
    }
    let requests = scene.fake.requests();
    assert_eq!(
        requests.iter().filter(|request| request.json()["grant_type"] == "refresh_token").count(),
        1
    );
}

fn spawn_on_anthropic(scene: &Scene, prompt: &str, flags: &[&str]) -> Value {
    let url = scene.fake.url();
    let spawn = ["spawn", prompt, "--provider", "anthropic", "--base-url", &url];
    scene.json(&[&spawn, flags].concat(), 0)
}

#[test]
fn a_conversation_with_thinking_outlives_new_instructions_and_another_folder() {
    let thinking = FakeProvider::builder().expect_no_refusals().handler(|request| {
        match request.conversation().step() {
            1 => call(shell("true")).with_reasoning("first this"),
            _ => Reply::text("done").with_reasoning("that is all"),
        }
    });
    let scene = Scene::with(thinking.start().unwrap());
    let first = spawn_on_anthropic(&scene, "one", &[]).text("task");
    scene.write("AGENTS.md", "Be terse.");
    let second = spawn_on_anthropic(&scene, "two", &["--continue", &first]).text("task");
    let third = spawn_on_anthropic(&scene, "three", &["--continue", &second, "--resumable"]);
    scene.write("../moved/AGENTS.md", "Be terse.");
    scene.json(&["wait", &third.text("task"), "-C", "../moved"], 0).has(json!({"result": "done"}));
}

#[test]
fn headers_come_from_the_user_s_file_and_the_vendor_s_variable_and_are_never_stored() {
    let mut scene = echo_scene();
    scene
        .write("../config/config.toml", "[headers]\nanthropic-workspace-id = 'wrkspc_of_the_file'");
    scene.write(".moorline/config.toml", "[headers]\nx-project = 'sneaked'");
    scene.set_env("ANTHROPIC_CUSTOM_HEADERS", "X-Team: team_of_the_variable");
    let task = spawn_on_anthropic(&scene, "go", &["--resumable"]).text("task");
    let done = scene.json(&["wait", &task], 0);
    assert!(done["notices"].to_string().contains("headers"), "{done}");

    let request = &scene.fake.model_requests()[0];
    let sent = ["anthropic-workspace-id", "x-team", "x-project"].map(|name| request.header(name));
    assert_eq!(sent, [Some("wrkspc_of_the_file"), Some("team_of_the_variable"), None]);
    for file in ["meta.json", "events.jsonl", "terminal.json"] {
        let stored = std::fs::read_to_string(scene.task_folder(&task).join(file)).unwrap();
        assert!(!stored.contains("_of_the_"), "{stored}");
    }

    scene.write("../config/config.toml", "[headers]\n'not a name' = 'x'");
    scene.finish(&mut scene.spawn("go", &[])).complained(2, "the header `not`");
}

#[test]
fn the_model_s_limits_reach_its_requests_and_outlive_a_continue() {
    let nearly_full = Reply::text("one").with_usage(Usage::new(95_000, 10));
    let scene = Scene::new([nearly_full, Reply::text("a summary"), Reply::text("two")]);
    let flags = ["--context-window", "100000", "--max-output-tokens", "777"];
    let first = spawn_on_anthropic(&scene, "go", &flags).text("task");
    let second = scene.json(&["spawn", "again", "--continue", &first], 0);
    second.has(json!({"result": "two"}));
    assert_eq!(of_type(&scene.journal(&second.text("task")), "compaction").len(), 1);
    assert!(scene.fake.model_requests().iter().all(|request| request.json()["max_tokens"] == 777));

    scene.run(&["spawn", "go", "--context-window", "0"]).complained(2, "--context-window");
    let on_an_agent =
        ["spawn", "go", "--backend", "claude", "--context-window", "9000", "--resumable"];
    scene.run(&on_an_agent).complained(2, "does not support --context-window");
}
