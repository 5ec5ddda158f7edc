//! The sandbox around a whole agent, and the same one around our own shell.

use std::{io::ErrorKind, net::TcpListener};

use moorline_e2e::scene::{Json, KEY, Scene};
use moorline_fake_provider::Reply;
use serde_json::{Value, json};

use super::{Agent, scene};

fn git(scene: &Scene, arguments: &str) -> String {
    scene.finish(scene.command("git").args(arguments.split(' '))).exited(0).stdout
}

#[track_caller]
fn assert_was_not_reached(listener: &TcpListener) {
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

/// Has the agent run a script, and returns the task's outcome.
pub(super) fn run_script(agent: Agent, scene: &Scene, script: &str, flags: &[&str]) -> Value {
    scene.write("probe.sh", script);
    scene.fake.push(agent.shell("bash probe.sh"));
    scene.fake.push(Reply::text("done"));
    agent.run(scene, "go", flags, 0)
}

pub(super) fn a_strict_sandbox_holds_and_work_can_be_committed(agent: Agent) {
    let scene = scene([]);
    for file in [".env", "../home/.ssh/id", "../config/private", "../extra/f", "../outside/f"] {
        scene.write(file, "secret");
    }
    scene.write("../home/.gitconfig", "[user]\nname = A\nemail = a@example.com");
    git(&scene, "init -q");
    scene.fake.push(agent.write(&scene));
    let probes = [
        ("grep secret ../outside/f", true),
        ("echo > ../extra/new", true),
        ("echo > $TMPDIR/new", true),
        ("git add hello.txt && git commit -m work", true),
        ("echo > ../outside/new", false),
        ("echo > ~/new", false),
        ("echo > ../data/new", false),
        ("grep secret ../config/private", false),
        ("grep secret ~/.ssh/id", false),
        ("grep secret .env", false),
        ("echo >> .env", false),
        ("echo > .git/hooks/pre-commit", false),
        ("git config core.pager x", false),
    ];
    let script = probes.map(|(probe, _)| format!("{probe} && echo '{probe}' >> worked\n")).concat();
    let flags = ["--sandbox", "strict", "--hide", ".env", "--allow-write", "../extra"];
    let done = run_script(agent, &scene, &script, &flags);
    let allowed = probes.iter().filter(|(_, is_allowed)| *is_allowed).map(|(probe, _)| *probe);
    assert_eq!(Vec::from_iter(scene.read("worked").lines()), Vec::from_iter(allowed));
    assert_eq!(git(&scene, "show --format=%s --name-only"), "work\n\nhello.txt\n");
    assert_eq!(scene.read(".env"), "secret");
    let notices = done["notices"].to_string();
    assert!(!notices.contains("not confined") && !notices.contains("replaced"), "{notices}");
}

pub(super) fn a_closed_network_leaves_the_provider(agent: Agent) {
    let (scene, other) = (scene([]), TcpListener::bind("127.0.0.1:0").unwrap());
    let (address, port) = (other.local_addr().unwrap(), other.local_addr().unwrap().port());
    let script = format!("echo > /dev/tcp/127.0.0.1/{port}\ncurl -m 9 http://{address}\ntouch ran");
    let done = run_script(agent, &scene, &script, &["--no-network"]);
    assert!(scene.workspace().join("ran").exists());
    assert_was_not_reached(&other);
    if agent != Agent::Http {
        assert!(done["denied_egress"].as_array().unwrap().contains(&json!(address.to_string())));
    }
}

pub(super) fn a_confined_conversation_goes_on(agent: Agent) {
    let scene = scene([Reply::text("the first answer")]);
    let first = agent.run(&scene, "one", &["--sandbox", "required"], 0).text("task");
    let done = run_script(agent, &scene, "touch ../escaped ran", &["--continue", &first]);
    assert!(scene.workspace().join("ran").exists() && !scene.path("escaped").exists());
    let heard = scene.fake.model_requests().pop().unwrap().json().to_string();
    assert!(heard.contains("the first answer"));
    // Gemini CLI cannot fork a session over ACP.
    assert_eq!(done["notices"].to_string().contains("rebuilt"), agent == Agent::Acp, "{done}");
}

pub(super) fn a_confined_reader_only_reads(agent: Agent) {
    let scene = scene([]);
    scene.write("note", "the contents");
    scene.fake.push(agent.read(&scene, "note"));
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = other.local_addr().unwrap().port();
    scene.fake.push(agent.shell(&format!("cat note > copy; echo > /dev/tcp/127.0.0.1/{port}")));
    scene.fake.push(Reply::text("ok"));
    agent.run(&scene, "read", &["--capability", "read-only", "--sandbox", "strict"], 0);
    let requests = scene.fake.model_requests();
    let heard = &requests[1].conversation().tool_results()[0].content;
    assert!(heard.contains("the contents"), "{heard}");
    assert!(!scene.workspace().join("copy").exists());
    assert_was_not_reached(&other);
}

pub(super) fn an_unconfined_agent_is_reported_and_gets_the_variables_named(agent: Agent) {
    let mut scene = scene([]);
    for (name, value) in [("PYTHONPATH", "src"), ("APP_A", "a"), ("APP_B", KEY), ("OTHER", "o")] {
        scene.set_env(name, value);
    }
    let script = "echo $PYTHONPATH,$APP_A,$APP_B,$OTHER > seen";
    let done = run_script(agent, &scene, script, &["--pass-env", "APP_*"]);
    assert_eq!(scene.read("seen"), "src,a,,\n");
    assert!(done["notices"].to_string().contains("not confined"), "{done}");
}

#[test]
fn a_hidden_file_that_a_person_saves_again_is_hidden_again_or_reported() {
    for agent in [Agent::Http, Agent::Claude] {
        let scene =
            scene([agent.shell("touch ran"), agent.shell("cat .env > seen").gated("saved")]);
        scene.fake.push(Reply::text("done"));
        scene.write(".env", "old");
        let run = scene.start(&mut agent.spawn(&scene, "go", &["--hide", ".env"]));
        scene.fake.gate("saved").reached(1).blocking();
        scene.write("new", "secret");
        std::fs::rename(scene.path("work/new"), scene.path("work/.env")).unwrap();
        scene.fake.gate("saved").open();
        let is_reported = run.finish().object(0)["notices"].to_string().contains("replaced");
        let was_read = scene.read("seen") == "secret";
        assert_eq!([is_reported, was_read], [agent != Agent::Http; 2], "{agent:?}");
    }
}

#[test]
fn strict_protects_all_that_git_would_read_as_settings() {
    let scene = scene([]);
    let set_up = "git init -q ../lib; git -C ../lib -c user.name=A -c user.email=a@example.com commit -qm one --allow-empty
        git init -q; git -c protocol.file.allow=always submodule -q add ../lib lib; mkdir -p .husky/_; touch more ~/.gitconfig
        git config core.hooksPath .husky/_; git config include.path ../more; git config extensions.worktreeConfig true";
    scene.finish(scene.command("sh").args(["-ec", set_up])).exited(0);
    scene.fake.push(Reply::tool_calls([crate::cli::write(".husky/_/pre-push", "x")]));
    let script = "for file in free .husky/_/pre-commit more .git/config.worktree lib/.git .git/modules/lib/config ~/.gitconfig
        do echo >> $file && echo $file >> worked; done";
    run_script(Agent::Http, &scene, script, &["--sandbox", "strict", "--allow-write", "../home"]);
    assert_eq!(scene.read("worked"), "free\n");
    assert!(!scene.path("work/.husky/_/pre-push").exists());
}

#[test]
fn hiding_gits_folder_works_and_hiding_a_tracked_file_is_reported() {
    let scene = scene([]);
    scene.write("tracked", "");
    git(&scene, "init -q");
    git(&scene, "add tracked");
    let flags = ["--hide", ".git", "--hide", "tracked"];
    let done = run_script(Agent::Http, &scene, "cat .git/HEAD > seen; echo ran >> seen", &flags);
    assert_eq!(scene.read("seen"), "ran\n");
    assert!(done["notices"].to_string().contains("git tracks"), "{done}");
}

#[test]
fn configured_paths_are_hidden_and_a_missing_one_is_not_created() {
    let scene = scene([]);
    scene.write(".moorline/config.toml", "hide = ['.env', '~/private']");
    scene.write("../home/private", "secret");
    scene.write("../config/config.toml", "hide = 'own'");
    scene.write("own", "secret");
    run_script(Agent::Http, &scene, "cat ~/private own > seen; echo ran >> seen", &[]);
    assert_eq!(scene.read("seen"), "ran\n");
    assert!(!scene.workspace().join(".env").exists());
}

#[test]
fn a_clouds_variables_pass_only_with_its_switch_and_never_past_a_base_url() {
    for (switch, expected) in [("0", "\n"), ("1", "region\n")] {
        let mut scene = scene([]);
        scene.set_env("CLAUDE_CODE_USE_BEDROCK", switch);
        scene.set_env("AWS_REGION", "region");
        // Were the base URL not to bind, the closed network would keep it from the cloud.
        run_script(Agent::Claude, &scene, "echo $AWS_REGION > seen", &["--no-network"]);
        assert_eq!(scene.read("seen"), expected);
    }
}
