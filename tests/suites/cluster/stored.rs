//! A database that an earlier release wrote, on a machine that has nothing else.

use moorline_e2e::{cluster::Postgres, scene::Json};

use crate::cli::formats::{finish_parked, format_1, go_on_serving};

#[test]
fn a_dump_of_format_1_goes_on() {
    let (postgres, (mut scene, tasks)) = (Postgres::start(), format_1());
    postgres.restore(&scene.path("postgres.sql"));
    postgres.hold_tasks_of(&mut scene, "15s");
    for folder in ["data", "work"].map(|name| scene.path(name)) {
        std::fs::remove_dir_all(&folder).and_then(|()| std::fs::create_dir(&folder)).unwrap();
    }
    finish_parked(&scene, &tasks.text("postgres_parked"));
    go_on_serving(&scene, &tasks.text("postgres_served"));
    // A later number would shut the earlier release out of the database.
    assert_eq!(postgres.sql("SELECT max(version) FROM moorline_migrations"), "1");
}
