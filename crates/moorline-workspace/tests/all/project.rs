//! Files that people wrote for other agents, from any folder of a repository.

use std::os::unix::fs::symlink;

use moorline_workspace::{SessionOptions, TrustStore, WorkspaceOptions, project_folders};
use serde_json::json;

use crate::{Scratch, assert_refused, begin, call, open, read, shell};

fn scratch_with(files: &[(&str, &str)]) -> Scratch {
    let scratch = Scratch::new();
    files.iter().for_each(|(path, text)| scratch.write(path, text));
    scratch
}

/// The words in capitals, which the tests' files use as their marks.
fn marks(text: &str) -> String {
    let is_mark =
        |word: &&str| word.len() > 1 && word.bytes().all(|byte| byte.is_ascii_uppercase());
    text.split_whitespace().filter(is_mark).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn instructions_come_from_every_usual_place_and_imports_stay_confined() {
    let scratch = scratch_with(&[
        ("home/.claude/CLAUDE.md", "USER @~/notes.md"),
        ("home/notes.md", "NOTES"),
        ("home/secret.md", "SECRET"),
        ("home/.claude/rules/r.md", "USERRULE"),
        ("home/.codex/AGENTS.md", "CODEX"),
        ("root/.git/HEAD", ""),
        ("root/AGENTS.md", "TOP"),
        (
            "root/CLAUDE.md",
            "@AGENTS.md EXTRA, see @docs/style.md. `@docs/no.md` @~/secret.md @gone.md @types/node",
        ),
        ("root/docs/style.md", "STYLE @../CLAUDE.md @deep.md"),
        ("root/docs/deep.md", "DEEP"),
        ("root/docs/no.md", "QUOTED"),
        ("root/.claude/CLAUDE.md", "DOTTED"),
        ("root/.claude/rules/a/b.md", "RULE"),
        ("root/CLAUDE.local.md", "LOCAL"),
        ("root/web/AGENTS.override.md", "OVERRIDE"),
        ("root/web/AGENTS.md", "OVERRIDDEN"),
        ("root/web/CLAUDE.md", "SHADOWED"),
        ("root/api/AGENTS.md", "ELSEWHERE"),
    ]);
    let (_, session) = open(
        WorkspaceOptions::new(scratch.at("root/web"))
            .sandbox(crate::SANDBOX)
            .user_home(scratch.at("home")),
    );
    assert_eq!(
        marks(&session.instructions()),
        "USER NOTES USERRULE CODEX TOP STYLE DEEP DOTTED RULE LOCAL OVERRIDE"
    );
    let notices = begin(&session).await.notices;
    let expected =
        ["secret.md is outside the workspace", "@gone.md does not exist", "CLAUDE.md was left out"];
    assert_eq!(notices.len(), expected.len(), "{notices:?}");
    assert!(
        notices.iter().zip(expected).all(|(notice, words)| notice.contains(words)),
        "{notices:?}"
    );
}

#[test]
fn a_repository_of_dotfiles_is_no_project() {
    let scratch = scratch_with(&[("root/.git/HEAD", ""), ("root/a/b/f", "")]);
    let folders = ["root", "root/a", "root/a/b"].map(|name| scratch.at(name));
    assert_eq!(project_folders(&folders[2], None), folders);
    assert_eq!(project_folders(&folders[2], Some(&folders[0])), folders[2..]);
}

#[tokio::test]
async fn a_subfolders_instructions_and_a_rule_for_some_paths_come_once_when_needed() {
    let scratch = scratch_with(&[
        ("root/web/AGENTS.md", "WEB"),
        ("root/web/app.js", ""),
        ("root/web/a,b.tsx", ""),
        ("root/api/CLAUDE.md", "API"),
        ("root/web/node_modules/p/AGENTS.md", "STRANGER"),
        (
            "root/.claude/rules/ts.md",
            "---\npaths:\n- \"lib/**\"\n- 'web/**/*.{ts,tsx}'\n---\nTYPES",
        ),
    ]);
    let session = scratch.model_session(SessionOptions::new("s"));
    assert_eq!(marks(&session.instructions()), "");
    for (path, expected) in [
        ("web/app.js", "WEB"),
        ("web/app.js", ""),
        ("web/node_modules/p/x", ""),
        ("web/a,b.tsx", "TYPES"),
    ] {
        assert_eq!(marks(&read(&session, path).await.text), expected, "{path}");
    }
    assert_eq!(marks(&shell(&session, "touch 'api/new'").await.text), "API");
    assert_eq!(marks(&read(&scratch.session(), "web/app.js").await.text), "");
}

#[tokio::test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
async fn the_tops_guards_skills_and_trusted_variables_apply_in_a_subfolder() {
    let key = "dummy-key-0123456789";
    let guard = json!({"matcher": "Read", "hooks": [{"command": "sh guard.sh"}]});
    let env = json!({"MODE": "test", "PORT": 80, "OPENAI_API_KEY": key});
    let scratch = scratch_with(&[
        ("root/.git/HEAD", ""),
        (
            "root/.claude/settings.json",
            &json!({"env": env, "hooks": {"PreToolUse": [guard]}}).to_string(),
        ),
        ("root/guard.sh", "echo \"from $CLAUDE_PROJECT_DIR.\" >&2; exit 2"),
        ("root/.claude/skills/s/SKILL.md", "Shared"),
        ("root/packages/web/f", key),
    ]);
    let (grants, top, web) =
        (TrustStore::new(scratch.at("trust")), scratch.at("root"), scratch.at("root/packages/web"));
    let reopen = || open(WorkspaceOptions::new(&web).trust(grants.clone())).1;
    let command = "echo \"$MODE $PORT $OPENAI_API_KEY\"";

    // A grant for the subfolder says nothing about the top.
    grants.grant(&web).unwrap();
    let session = reopen();
    assert_refused(read(&session, "f").await, &format!("from {}.", top.display()));
    assert_eq!(shell(&session, command).await.text, "  \n");
    let notice = begin(&session).await.notices.remove(0);
    assert!(
        notice.contains("`env` was not set") && notice.ends_with(top.to_str().unwrap()),
        "{notice}"
    );

    grants.grant(&top).unwrap();
    let session = reopen();
    assert!(read(&session, "f").await.denied);
    assert_eq!(shell(&session, &format!("{command}; cat f")).await.text, "test 80 \n[redacted]");
    assert!(call(&session, "skill", json!({"name": "s"})).await.text.ends_with("Shared"));
}

#[tokio::test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
async fn a_configuration_that_is_linked_in_can_be_read_wherever_it_is_offered() {
    let scratch = scratch_with(&[
        ("dotfiles/AGENTS.md", "MINE @style.md"),
        ("dotfiles/style.md", "STYLE"),
        ("dotfiles/by-file/SKILL.md", "Linked"),
        ("dotfiles/by-folder/SKILL.md", "Linked"),
        ("dotfiles/moorline/library/aside/SKILL.md", "Linked"),
        ("dotfiles/moorline/skills/by-file/other", ""),
        ("dotfiles/moorline/skills/private/other", ""),
        ("dotfiles/moorline/mcp.json", "{}"),
        ("root/docs/skill.md", "Linked"),
        ("root/.claude/skills/in-project/other", ""),
    ]);
    for (link, target) in [
        ("config", "dotfiles/moorline"),
        ("config/AGENTS.md", "dotfiles/AGENTS.md"),
        ("config/skills/by-file/SKILL.md", "dotfiles/by-file/SKILL.md"),
        ("config/skills/by-folder", "dotfiles/by-folder"),
        ("config/skills/aside", "dotfiles/moorline/library/aside"),
        ("config/skills/private/SKILL.md", "dotfiles/moorline/mcp.json"),
        ("root/.claude/skills/in-project/SKILL.md", "root/docs/skill.md"),
    ] {
        symlink(scratch.at(target), scratch.at(link)).unwrap();
    }
    let (handle, session) = open(scratch.options().config_dir(scratch.at("config")));
    let text = session.instructions();
    assert!(marks(&text) == "MINE STYLE" && !text.contains("private"), "{text}");
    assert!(handle.load_errors()[0].to_string().contains("private to Moorline"));
    for name in ["by-file", "by-folder", "aside", "in-project"] {
        let skill = call(&session, "skill", json!({"name": name})).await.text;
        let folder =
            skill.strip_prefix("[the skill's folder is ").and_then(|s| s.strip_suffix("]\nLinked"));
        let file = format!("{}/SKILL.md", folder.unwrap_or_else(|| panic!("{skill}")));
        assert_eq!(read(&session, &file).await.text, "Linked");
        assert_eq!(shell(&session, &format!("cat {file}")).await.text, "Linked", "{name}");
    }
    assert!(shell(&session, "cat ../config/mcp.json").await.is_error);
}
