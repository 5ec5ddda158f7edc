use std::fs;

use moorline_disk::watch::{Event, Watcher};

fn events(watcher: &Watcher<&str>) -> Vec<String> {
    let mut events = Vec::new();
    watcher.drain(|event| events.push(format!("{event:?}").replace('"', "")));
    events.dedup();
    events
}

#[test]
fn every_write_that_has_returned_is_reported_once_and_no_read_is() {
    let (top, watcher) = (tempfile::tempdir().unwrap(), Watcher::new().unwrap());
    watcher.add(top.path(), "top").unwrap();
    fs::write(top.path().join("a"), "1").unwrap();
    fs::create_dir(top.path().join("d")).unwrap();
    assert_eq!(events(&watcher), ["File(top, a)", "Subfolder(top, d)"]);

    fs::read(top.path().join("a")).unwrap();
    assert_eq!(events(&watcher), [""; 0]);
}

#[test]
fn a_removed_folder_is_no_longer_watched() {
    let (top, watcher) = (tempfile::tempdir().unwrap(), Watcher::new().unwrap());
    let folder = top.path().join("d");
    fs::create_dir(&folder).unwrap();
    watcher.add(&folder, "d").unwrap();
    assert_eq!(watcher.folder_count(), 1);
    fs::remove_dir(&folder).unwrap();
    let events = events(&watcher);
    assert_eq!(events, ["Folder(d)", "Unwatched(d)"]);
    assert_eq!(watcher.folder_count(), 0);
}

#[test]
fn a_link_is_not_followed() {
    let (top, watcher) = (tempfile::tempdir().unwrap(), Watcher::new().unwrap());
    std::os::unix::fs::symlink(".", top.path().join("link")).unwrap();
    assert!(watcher.add(&top.path().join("link"), ()).is_err());
}

#[test]
fn a_flood_is_reported_as_lost_events() {
    let (top, watcher) = (tempfile::tempdir().unwrap(), Watcher::new().unwrap());
    watcher.add(top.path(), ()).unwrap();
    // Two files in turn, since the kernel joins equal events in a row.
    let files = ["a", "b"].map(|name| fs::File::create(top.path().join(name)).unwrap());
    for file in files.iter().cycle().take(70_000) {
        file.set_len(0).unwrap();
    }
    let mut is_lost = false;
    watcher.drain(|event| is_lost |= event == Event::Lost);
    assert!(is_lost);
}
