use std::{fs, net::TcpListener, path::Path};

use moorline_process::{Network, RunOptions, SandboxPolicy};

use crate::bash;

async fn succeeds(policy: &SandboxPolicy, folder: &Path, script: &str) -> bool {
    let command = bash(script).current_dir(folder).sandbox(policy.build().unwrap());
    command.run(RunOptions::new()).await.unwrap().status.success()
}

#[tokio::test]
async fn writes_and_reads_follow_the_policy() {
    let temp = tempfile::tempdir().unwrap();
    for folder in ["work", "other", "data", "data/open"] {
        fs::create_dir(temp.path().join(folder)).unwrap();
        fs::write(temp.path().join(folder).join("f"), "text").unwrap();
    }
    std::os::unix::fs::symlink("data", temp.path().join("link")).unwrap();
    let policy = SandboxPolicy::new()
        .allow_write(temp.path().join("work"))
        .allow_write(temp.path().join("missing"))
        .allow_read(temp.path().join("data/open"))
        .hide(temp.path().join("data"));
    for (script, allowed) in [
        ("mkdir work/d && echo >work/d/a && ln work/d/a work/b && rm -r work/d", true),
        ("cat other/f data/open/f >/dev/null && ls .", true),
        ("echo >other/new", false),
        ("truncate -s0 other/f", false),
        ("rm other/f", false),
        ("cat data/f", false),
        ("cat link/f", false),
        ("ln data/f work/stolen", false),
    ] {
        assert_eq!(succeeds(&policy, temp.path(), script).await, allowed, "{script}");
    }
}

#[tokio::test]
async fn a_hidden_folder_stays_hidden_inside_a_writable_one() {
    let temp = tempfile::tempdir().unwrap();
    let (top, data) = (temp.path(), temp.path().join("a/data"));
    fs::create_dir_all(&data).unwrap();
    fs::create_dir(top.join("src")).unwrap();
    fs::write(data.join("f"), "secret").unwrap();
    let policy = SandboxPolicy::new().allow_write(top).hide(&data).hide(data.join("f"));
    assert!(succeeds(&policy, top, "echo >src/a && cat src/a").await);
    assert!(
        !succeeds(&policy, top, "cat a/data/f || echo >a/data/f || mv a/data src || mv a b").await
    );
    assert_eq!(fs::read_to_string(data.join("f")).unwrap(), "secret");

    let probe = bash("unshare -m true || unshare -Urm true").run(RunOptions::new()).await.unwrap();
    assert_eq!(succeeds(&policy, top, "echo >new && cat new").await, probe.status.success());
}

#[tokio::test]
async fn ancestors_cannot_be_inspected_or_signalled() {
    let (policy, root) = (SandboxPolicy::new(), Path::new("/"));
    assert!(succeeds(&policy, root, "cat /proc/self/environ").await);
    let owner = std::process::id();
    let script = format!("cat /proc/{owner}/environ || cat /proc/$PPID/environ");
    assert!(!succeeds(&policy, root, &script).await);
    assert!(!succeeds(&policy, root, "kill -0 $PPID").await);
}

#[tokio::test]
async fn the_network_follows_the_policy() {
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [port, other] = listeners.each_ref().map(|l| l.local_addr().unwrap().port());
    for (network, allowed) in [
        (Network::Open, true),
        (Network::Closed, false),
        (Network::OnlyPort(port), true),
        (Network::OnlyPort(other), false),
    ] {
        let policy = SandboxPolicy::new().network(network);
        let script = format!("exec 3<>/dev/tcp/127.0.0.1/{port}");
        assert_eq!(succeeds(&policy, Path::new("/"), &script).await, allowed, "{network:?}");
    }
}

#[tokio::test]
async fn a_protected_path_is_read_only_or_the_policy_is_refused() {
    let temp = tempfile::tempdir().unwrap();
    let top = temp.path();
    fs::create_dir(top.join("git")).unwrap();
    fs::write(top.join("git/config"), "text").unwrap();
    let policy = SandboxPolicy::new().allow_write(top);
    let policy = policy.protect(top.join("git/config")).protect(top.join("git/hooks"));
    let probe = bash("unshare -m true || unshare -Urm true").run(RunOptions::new()).await.unwrap();
    if !probe.status.success() {
        return assert!(policy.build().unwrap_err().to_string().contains("mount namespace"));
    }
    for (script, allowed) in [
        ("grep text git/config && echo >git/index && rm git/index", true),
        ("echo >>git/config", false),
        ("echo >git/new && mv git/new git/config", false),
        ("ln git/config link", false),
        ("echo >git/hooks/pre-commit", false),
        ("rmdir git/hooks", false),
        ("mv git other", false),
    ] {
        assert_eq!(succeeds(&policy, top, script).await, allowed, "{script}");
    }
    assert!(!succeeds(&policy.read_only(), top, "echo >new").await);
}

#[tokio::test]
async fn discarded_writes_succeed_where_the_system_allows_and_never_change_the_folder() {
    let temp = tempfile::tempdir().unwrap();
    let folder = temp.path().join("a,b:c");
    for name in [&folder, &temp.path().join("lower"), &temp.path().join("probe")] {
        fs::create_dir(name).unwrap();
    }
    for name in ["log", "secret"] {
        fs::write(folder.join(name), "old\n").unwrap();
    }
    let overlay = "mount -t tmpfs none probe && mkdir probe/u probe/w && mount -t overlay none lower -o lowerdir=lower,upperdir=probe/u,workdir=probe/w,userxattr";
    let probe = bash(&format!("unshare -m sh -c '{overlay}' || unshare -Urm sh -c '{overlay}'"));
    let probe = probe.current_dir(temp.path()).run(RunOptions::new()).await.unwrap();

    let policy = SandboxPolicy::new().discard_writes(&folder);
    let writes =
        "echo new >>log && grep old log && grep new log && mkdir d && : >secret && rm secret";
    assert_eq!(succeeds(&policy, &folder, writes).await, probe.status.success());
    assert!(!succeeds(&policy, &folder, "grep new log || echo >../beside").await);
    assert!(
        !succeeds(&policy.hide(folder.join("secret")), &folder, "cat secret || echo >>log").await
    );
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    for name in ["log", "secret"] {
        assert_eq!(fs::read_to_string(folder.join(name)).unwrap(), "old\n");
    }
}

#[tokio::test]
async fn a_folder_is_shown_in_the_place_of_another_with_its_own_rights_or_the_policy_is_refused() {
    let temp = tempfile::tempdir().unwrap();
    let (copy, original) = (temp.path().join("copy"), temp.path().join("original"));
    for folder in [&copy, &original] {
        fs::create_dir(folder).unwrap();
        fs::write(folder.join("name"), folder.file_name().unwrap().as_encoded_bytes()).unwrap();
    }
    fs::write(copy.join("secret"), "text").unwrap();
    let policy =
        SandboxPolicy::new().allow_write(&copy).hide(copy.join("secret")).show_at(&copy, &original);
    let probe = bash("unshare -m true || unshare -Urm true").run(RunOptions::new()).await.unwrap();
    if !probe.status.success() {
        return assert!(policy.build().unwrap_err().to_string().contains("mount namespace"));
    }
    assert!(
        succeeds(&policy, &original, "grep copy name && grep copy $PWD/name && echo >new").await
    );
    assert!(!succeeds(&policy, &original, "cat secret").await);
    assert!(copy.join("new").exists() && !original.join("new").exists());
}

#[tokio::test]
async fn only_what_is_withheld_can_be_entrusted() {
    let temp = tempfile::tempdir().unwrap();
    let top = temp.path();
    fs::create_dir(top.join("own")).unwrap();
    for file in ["own/sign-in", "own/private", "linked", "other"] {
        fs::write(top.join(file), "secret").unwrap();
    }
    std::os::unix::fs::symlink("../linked", top.join("own/link")).unwrap();
    let withheld = ["own/sign-in", "own/private", "own/link", "other", "missing"];
    let policy = SandboxPolicy::new().allow_write(top).hide(top.join("own/private"));
    let policy =
        withheld.map(|name| top.join(name)).into_iter().fold(policy, SandboxPolicy::withhold);
    assert!(!succeeds(&policy, top, "grep -q secret own/* other").await);
    let policy = policy.entrust(top.join("own"));
    assert!(succeeds(&policy, top, "grep secret own/sign-in && grep secret own/link").await);
    assert!(!succeeds(&policy, top, "grep -q secret own/private other").await);
    assert!(!top.join("missing").exists());
}
