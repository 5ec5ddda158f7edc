//! One stream over many tasks.

use moorline::engine::{Cursor, Progress, Update};
use moorline_backend::Action;
use moorline_backend_mock::{MockBackend, Script, When, event};

use crate::world::World;

async fn all(mut progress: Progress) -> Vec<Update> {
    let mut updates = Vec::new();
    while let Some(update) = progress.next().await.unwrap() {
        updates.push(update);
    }
    updates
}

fn places(updates: &[Update]) -> Vec<(String, u64)> {
    let mut places = Vec::from_iter(updates.iter().map(|it| (it.task.to_string(), it.entry.seq())));
    places.sort();
    places
}

#[tokio::test]
async fn it_gives_each_record_of_a_family_once_live_or_later_or_from_any_cursor() {
    let world = World::new(
        MockBackend::new().rule(When::new(), Script::text("done").running("echo \u{1b}[2J")),
    );
    let moorline = world.open().await;
    let task = moorline.flow(world.project(), "test").spawn().await.unwrap();
    let running = world.run(async |flow| {
        let asked = flow.each(["x", "y", "z"], 3, async |flow, item| {
            Ok(flow.agent("a").ask("ask", item).await?)
        });
        Ok(asked.await.iter().flatten().count())
    });
    let (live, count) = tokio::join!(all(moorline.engine().progress([task])), running);
    assert_eq!(count.unwrap(), 3);
    let later = all(moorline.engine().progress([task, task])).await;
    assert_eq!(places(&live), places(&later));
    assert!(places(&later).windows(2).all(|pair| pair[0] != pair[1]));

    let is_echo = |update: &&Update| {
        update.call.as_ref().is_some_and(|call| matches!(call.action, Action::Run { .. }))
    };
    let lines = Vec::from_iter(later.iter().filter(is_echo).filter_map(Update::line));
    assert!(
        lines.len() == 3 && lines.iter().any(|line| line.ends_with("y/ask: run echo  [2J")),
        "{lines:?}"
    );

    for given in [1, later.len() / 2, later.len() - 1] {
        let (mut progress, mut updates) = (moorline.engine().progress([task]), Vec::new());
        for _ in 0..given {
            updates.extend(progress.next().await.unwrap());
        }
        let cursor: Cursor =
            serde_json::from_str(&serde_json::to_string(progress.cursor()).unwrap()).unwrap();
        updates.extend(all(moorline.engine().progress([task]).after(cursor)).await);
        assert_eq!(places(&updates), places(&later));
        assert!(
            (updates.last().unwrap().total.cost_usd.unwrap() - 3.0 * event::COST_USD).abs() < 1e-9
        );
    }
}
