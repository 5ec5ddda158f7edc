//! Many machines: a private PostgreSQL, Temporal's development server, and a data folder for each "machine".

mod replicas;
mod store;

use moorline_e2e::{cluster::Postgres, scene::Scene};

fn share_store(scene: &mut Scene, postgres: &Postgres, lease: &str) {
    scene.set_env("MOORLINE_STORE", postgres.url());
    scene.set_env("MOORLINE_LEASE", lease);
}
