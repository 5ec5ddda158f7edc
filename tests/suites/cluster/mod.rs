//! Many machines: a private PostgreSQL, Temporal's development server, and a data folder for each "machine".

mod isolated;
mod replicas;
mod stored;
mod travel;
mod urls;
mod workers;
