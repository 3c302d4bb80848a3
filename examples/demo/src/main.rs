//! A small donations API behind Tidegate, or any rules file in front of a 200.

mod donations;
mod idempotency;

use std::{env, error::Error, net::SocketAddr, path::PathBuf, process::ExitCode};

use axum::Router;
use clap::Parser;
use tidegate::{Limiter, PostgresStore, RateLimitLayer, RedisStore, Rules, VercelKvStore};
use tidegate_admin::Admin;

const ADMIN_PATH: &str = "/_tidegate";
const PASSWORD_VARIABLE: &str = "TIDEGATE_ADMIN_PASSWORD";

/// A small donations API behind Tidegate.
///
/// The operator's page is at /_tidegate. Its password is TIDEGATE_ADMIN_PASSWORD, or else a random
/// one that is printed.
#[derive(Parser)]
struct Options {
    /// Where to listen
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: String,
    /// memory, redis://…, redis+cluster://host:port,…, redis+sentinel://host:port,…/NAME,
    /// postgres://… or vercel-kv (from the environment)
    #[arg(long, value_name = "URL", default_value = "memory")]
    store: String,
    /// A rules file to try, which is followed as it changes; every path then answers 200
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

async fn limiter(rules: Rules, store: &str) -> Result<Limiter, Box<dyn Error>> {
    let limiter = Limiter::builder(rules);
    let limiter = match store {
        "memory" => limiter,
        "vercel-kv" => limiter.store(VercelKvStore::from_env()?.verified().await?),
        url if url.starts_with("postgres") => limiter.store(PostgresStore::connect(url).await?),
        url if url.starts_with("redis") => {
            limiter.store(RedisStore::connect_lazy(url)?.verified().await?)
        }
        _ => {
            return Err("--store is memory, vercel-kv, or a redis://, redis+cluster://, \
                redis+sentinel:// or postgres:// URL"
                .into());
        }
    };
    Ok(limiter.build())
}

/// The admin password, and how to tell the user of it. One that they chose stays out of the output.
fn admin_password() -> Result<(String, String), Box<dyn Error>> {
    match env::var(PASSWORD_VARIABLE) {
        Ok(password) => Ok((password, format!("from {PASSWORD_VARIABLE}"))),
        Err(env::VarError::NotUnicode(_)) => {
            Err(format!("{PASSWORD_VARIABLE} is not UTF-8").into())
        }
        Err(env::VarError::NotPresent) => {
            let password = format!("{:016x}", getrandom::u64().map_err(|it| it.to_string())?);
            Ok((password.clone(), password))
        }
    }
}

async fn serve(options: Options) -> Result<(), Box<dyn Error>> {
    let (limiter, app) = match &options.config {
        Some(path) => {
            let limiter = limiter(Rules::from_file(path)?, &options.store).await?;
            let path = path.clone();
            // By name each time, so that a rename or a swapped symlink is followed too.
            limiter.reload_every("500ms", move || std::future::ready(Rules::from_file(&path)))?;
            (limiter.clone(), Router::new().fallback("ok\n").layer(RateLimitLayer::new(limiter)))
        }
        None => {
            let limiter = limiter(donations::rules()?, &options.store).await?;
            (limiter.clone(), donations::app(limiter))
        }
    };
    let (password, password_hint) = admin_password()?;
    let admin =
        Admin::new(&limiter, password).map_err(|error| format!("{PASSWORD_VARIABLE}: {error}"))?;
    // After the app's layers, so that no rule limits it.
    let app = app.nest_service(ADMIN_PATH, admin.router());
    let listener = tokio::net::TcpListener::bind(&options.listen).await;
    let listener =
        listener.map_err(|error| format!("cannot listen on {}: {error}", options.listen))?;
    let address = listener.local_addr()?;
    println!("Listening on http://{address}. Try:\n");
    println!(
        "  for i in $(seq 12); do curl -si -X POST http://{address}/donations | head -1; done\n"
    );
    println!("See who is limited at http://{address}{ADMIN_PATH}");
    println!("Any user name; password {password_hint}");
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    match serve(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
