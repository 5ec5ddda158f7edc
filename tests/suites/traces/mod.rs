//! OpenTelemetry spans.

pub(crate) mod collector;

use std::sync::Arc;

use moorline::{Environment, Moorline};
use moorline_backend_mock::MockBackend;
use moorline_e2e::{
    scene::{Json, Scene, steps},
    served::{Served, say},
};
use moorline_fake_provider::{ApiError, Reply, Script, Usage, When};
use serde_json::{Value, json};

use self::collector::{Collector, SILENCE, decode, tree};
use crate::cli::{call, formats::format_1, shell, tool_results};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CALLER: &str = "b7ad6b7169203331";

fn named<'a>(spans: &'a [Value], name: &str) -> &'a Value {
    spans
        .iter()
        .find(|span| span["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {spans:#?}"))
}

fn spawn(scene: &Scene, variables: &[(&str, &str)]) -> Value {
    scene.finish(scene.spawn("go", &["--json"]).envs(variables.iter().copied())).object(0)
}

fn plain_scene() -> Scene {
    Scene::new(Script::new().default_reply(Reply::text("done")))
}

#[test]
fn a_killed_task_and_its_children_are_one_trace_under_the_caller() {
    let delegate = |prompt| Reply::tool_call("spawn", json!({"prompt": prompt}));
    let slow = || When::new().user_contains("slow child");
    let script = Script::new()
        .rule(When::new().user_contains("quick child"), Reply::text("done"))
        .rule(slow().step(1), call(shell("true")))
        .rule(slow().step(2), Reply::text("done").gated("child"))
        .rule(When::new().step(1), delegate("quick child"))
        .rule(When::new().step(2), delegate("slow child"));
    let mut scene = Scene::new(script.default_reply(Reply::text("done")));
    let collector = Collector::of(&mut scene);
    let mut record = scene.spawn("go", &["--resumable", "--json"]);
    let task = &scene
        .finish(record.env("TRACEPARENT", format!("00-{TRACE}-{CALLER}-01")))
        .object(0)
        .text("task");

    // Nothing that the first driver sends is taken, not even the spans of the child that settles.
    collector.answer_with(SILENCE);
    let driver =
        scene.start(scene.moorline(&["wait", task]).env("OTEL_BSP_SCHEDULE_DELAY", "3600000"));
    scene.fake.gate("child").reached(1).blocking();
    let lost = decode(&scene, [collector.requests.recv().unwrap()]);
    driver.kill();
    collector.answer_with(200);
    scene.fake.gate("child").open();
    scene.json(&["wait", task], 0);

    let spans = collector.spans(&scene);
    let (root, child) = ("invoke_agent http", "execute_tool spawn > invoke_agent http");
    let mut expected = vec![root.to_owned()];
    for (count, path) in [
        (3, "chat test-model".into()),
        (2, "execute_tool spawn".into()),
        (2, child.into()),
        (3, format!("{child} > chat test-model")),
        (1, format!("{child} > execute_tool shell")),
    ] {
        expected.extend(vec![format!("{root} > {path}"); count]);
    }
    assert_eq!(tree(&spans, CALLER), expected);
    assert!(
        spans[0]["trace"] == TRACE && lost.iter().all(|span| spans.contains(span)),
        "{lost:#?}"
    );

    scene.json(&["wait", task], 0);
    assert!(collector.requests.try_recv().is_err(), "spans were sent again");
    scene
        .json(&["export", task, "--otlp"], 0)
        .has(json!({"trace_id": TRACE, "spans": spans.len()}));
    assert_eq!(collector.spans(&scene), spans);
}

#[test]
fn spans_follow_the_conventions_and_have_content_only_if_asked() {
    let first = call(shell("echo private-output; env; false"))
        .with_usage(Usage::new(100, 7).with_cache(40, 0));
    let mut scene = Scene::new([first, Reply::error(ApiError::status(400))]);
    let collector = Collector::of(&mut scene);
    scene.set_env("OTEL_EXPORTER_OTLP_HEADERS", "x-key=collectors%20key");
    scene.set_env("OTEL_RESOURCE_ATTRIBUTES", "team=a%2Cb,service.name=loses");
    scene.set_env("OTEL_SERVICE_NAME", "ci");
    scene.set_env("TRACEPARENT", "00-nonsense");
    let done = scene.finish(&mut scene.spawn("private-prompt", &["--json"])).object(1);
    let (task, usage) = (&done.text("task"), &done["usage"]);

    let requests = Vec::from_iter(collector.requests.try_iter());
    assert!(requests[0].head.contains("x-key: collectors key"));
    assert!(
        tool_results(&scene)[0].contains("PATH=") && !tool_results(&scene)[0].contains("x-key")
    );
    scene.finish(scene.command("grep").args(["-r", "collectors", "../data"])).exited(1);
    let spans = decode(&scene, requests);
    assert_eq!(tree(&spans, "").len(), 4);
    assert!(
        !json!(spans).to_string().contains("private") && spans.iter().all(|it| it["message"] == "")
    );
    named(&spans, "invoke_agent http").has(json!({
        "gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "http", "gen_ai.conversation.id": task,
        "error.type": "failed", "status": "STATUS_CODE_ERROR", "resource": {"service.name": "ci", "team": "a,b"},
    }));
    named(&spans, "execute_tool shell")
        .has(json!({"gen_ai.tool.name": "shell", "error.type": "failed"}))
        .text("gen_ai.tool.call.id");
    spans.iter().find(|span| span["error.type"].is_null()).unwrap().has(json!({
        "name": "chat test-model", "kind": "SPAN_KIND_CLIENT", "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "test-model", "gen_ai.response.finish_reasons": ["tool_call"],
        "gen_ai.usage.input_tokens": usage["input_tokens"].as_u64().unwrap() + 40,
        "gen_ai.usage.cache_read.input_tokens": 40, "gen_ai.usage.output_tokens": 7,
    }));

    scene.set_env("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY");
    scene.json(&["export", task, "--otlp"], 0);
    let spans = collector.spans(&scene);
    let (root, tool) = (named(&spans, "invoke_agent http"), named(&spans, "execute_tool shell"));
    assert!(
        root.text("gen_ai.input.messages").contains("private-prompt")
            && root.text("message").contains("400")
    );
    assert!(tool.text("gen_ai.tool.call.arguments").contains("echo private-output"));
    assert!(tool.text("gen_ai.tool.call.result").contains("private-output"));
}

#[test]
fn a_collector_that_never_answers_holds_up_no_task_and_loses_no_span() {
    let mut scene = Scene::new(steps([
        call(shell("true")),
        call(shell("true")).gated("second"),
        Reply::text("done"),
    ]));
    let collector = Collector::of(&mut scene);
    collector.answer_with(SILENCE);
    scene.set_env("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000");
    let driver = scene.start(scene.spawn("go", &["--json"]).env("OTEL_BSP_SCHEDULE_DELAY", "1"));
    collector.requests.recv().unwrap();
    scene.fake.gate("second").open();
    let task = driver.finish().object(0).has(json!({"result": "done"})).text("task");

    collector.answer_with(200);
    scene.json(&["wait", &task], 0);
    assert_eq!(tree(&collector.spans(&scene), "").len(), 6);
}

#[test]
fn what_turns_spans_off_or_keeps_them_back_is_told_by_an_export() {
    let mut scene = plain_scene();
    let task = &spawn(&scene, &[]).text("task");
    scene.run(&["export", task, "--otlp"]).complained(2, "set OTEL_EXPORTER_OTLP_ENDPOINT");
    let collector = Collector::of(&mut scene);

    let unsampled =
        spawn(&scene, &[("TRACEPARENT", &format!("00-{TRACE}-{CALLER}-00"))]).text("task");
    spawn(&scene, &[("OTEL_SDK_DISABLED", "TRUE")]).has(json!({"notices": []}));
    let notices = spawn(&scene, &[("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")])["notices"].to_string();
    assert!(notices.contains("only http/protobuf"), "{notices}");
    assert!(collector.requests.try_recv().is_err());
    scene.json(&["export", &unsampled, "--otlp"], 0).has(json!({"trace_id": TRACE, "spans": 2}));

    collector.answer_with(401);
    spawn(&scene, &[]);
    scene.run(&["export", task, "--otlp"]).complained(1, "status 401");
    collector.answer_with(SILENCE);
    scene.set_env("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "50");
    scene.run(&["export", task, "--otlp"]).complained(1, "cannot reach the collector");
}

#[test]
fn a_server_joins_the_trace_of_each_request_and_tries_a_busy_collector_again() {
    let mut scene = plain_scene();
    let collector = Collector::of(&mut scene);
    let (server, header) =
        (Served::start(&scene, &[]), format!("traceparent: 00-{TRACE}-{CALLER}-01"));
    let spawn_task = json!({"name": "spawn_task", "arguments": {"prompt": "go", "context": "c"}});
    for (route, method, params) in
        [("POST /a2a", "message/send", say("c", "go")), ("POST /mcp", "tools/call", spawn_task)]
    {
        collector.answer_with(503);
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        server.request(route, &[&header], &request.to_string()).json();
        collector.requests.recv().unwrap();
        collector.answer_with(200);
        let spans = decode(&scene, collector.requests.recv());
        named(&spans, "invoke_agent http")
            .has(json!({"trace": TRACE, "parent": CALLER, "gen_ai.conversation.id": "c"}));
    }
}

#[test]
fn tasks_of_the_first_release_are_exported() {
    let (mut scene, tasks) = format_1();
    let collector = Collector::of(&mut scene);
    scene.json(&["export", &tasks.text("rewound"), "--otlp"], 0).has(json!({"notices": []}));
    assert!(
        tree(&collector.spans(&scene), "")
            .contains(&"invoke_agent http > execute_tool shell".into())
    );
    let parked = scene.json(&["export", &tasks.text("parked"), "--otlp"], 0);
    assert!(parked["notices"][0].to_string().contains("has not settled"), "{parked}");
}

#[tokio::test]
async fn a_programs_flow_has_its_agents_under_its_steps() {
    let mut scene = Scene::new([]);
    let collector = Collector::of(&mut scene);
    let environment = Environment::default()
        .with("HOME", scene.path("home"))
        .with("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url);
    let mock = MockBackend::with_scripts([moorline_backend_mock::Script::text("done")]);
    let moorline =
        Moorline::builder(environment).agent("coder", Arc::new(mock)).open().await.unwrap();
    let flow = moorline.flow(scene.workspace(), "ship");
    flow.run(async |flow| Ok(flow.agent("coder").ask("fix", "go").await.map(drop)?)).await.unwrap();
    moorline.flush_traces().await;

    let mut paths = tree(&collector.spans(&scene), "");
    paths.retain(|path| !path.contains("> chat"));
    let step = "invoke_agent ship > step fix";
    assert_eq!(paths, ["invoke_agent ship", step, &format!("{step} > invoke_agent coder")]);
    let rows = moorline.list(None, moorline::store::ListQuery::newest(2)).await.unwrap().tasks;
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.backend.as_deref())), [Some("mock"), None]);
}
