//! A profile and a sweep in a real notebook: Jupyter's server and page, and a kernel with the Python package.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::chromium::{Browser, PATIENCE, POLL};

const CELLS: [&str; 3] = [
    "import torch, zellige\n\
     layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh())\n\
     model, x = zellige.inferenceModel(layers, zellige.Options().tiles(4)), torch.ones(32, 64)",
    "model.profile(x)",
    "zellige.sweep(model, (x,), [zellige.Target('bow').replace(tiles=n, tile_bytes=16384) for n in (1, 8, 16)])",
];
/// Port 0 lets the system choose one. The others keep the page from asking the internet for news and extensions.
const FLAGS: &str = "--ip=127.0.0.1 --port=0 --no-browser --allow-root --expose-app-in-browser \
                     --LabApp.news_url=None --LabApp.extension_manager=readonly \
                     --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate";
const PROFILE: &str = "iframe[title='zellige profile']";
const SWEEP: &str = "iframe[title='zellige sweep']";

/// A server of its own, whose settings and files are all in one temporary folder.
struct Server {
    process: Child,
    folder: TempDir,
}

impl Server {
    fn start(cells: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let cell = |(id, source): (usize, &&str)| {
            json!({
                "id": id.to_string(), "cell_type": "code", "source": source,
                "metadata": {}, "outputs": [], "execution_count": null,
            })
        };
        let notebook = json!({
            "nbformat": 4,
            "nbformat_minor": 5,
            "metadata": { "kernelspec": { "name": "python3", "display_name": "Python 3" } },
            "cells": cells.iter().enumerate().map(cell).collect::<Vec<_>>(),
        });
        fs::write(folder.path().join("study.ipynb"), notebook.to_string()).unwrap();
        let homes = [
            "JUPYTER_CONFIG_DIR",
            "JUPYTER_DATA_DIR",
            "JUPYTER_RUNTIME_DIR",
            "IPYTHONDIR",
        ];
        let process = Command::new("jupyter")
            .arg("notebook")
            .args(FLAGS.split_whitespace())
            .envs(homes.map(|name| (name, folder.path())))
            .current_dir(folder.path())
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .expect("jupyter must be on PATH");
        Self { process, folder }
    }

    /// What the server writes about itself once it listens.
    fn description(&self) -> Option<Value> {
        let file = self.folder.path().join(format!("jpserver-{}.json", self.process.id()));
        serde_json::from_slice(&fs::read(file).ok()?).ok()
    }

    fn notebook_url(&mut self) -> String {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(server) = self.description() {
                let [url, token] = ["url", "token"].map(|key| server[key].as_str().unwrap());
                return format!("{url}notebooks/study.ipynb?token={token}");
            }
            let is_alive = self.process.try_wait().unwrap().is_none();
            assert!(is_alive && Instant::now() < deadline, "`jupyter notebook` must start");
            std::thread::sleep(POLL);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Its kernel sees that the server has gone, and ends too.
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

#[test]
#[ignore = "needs chromium, and jupyter with the Python package"]
fn a_notebook_shows_a_profile_and_a_sweep() {
    let mut server = Server::start(&CELLS);
    let mut page = Browser::start();
    // Chromium does not draw a frame that is out of view, so the window shows the whole notebook.
    let window = json!({ "width": 1400, "height": 2400, "deviceScaleFactor": 1, "mobile": false });
    page.send("Emulation.setDeviceMetricsOverride", window);
    page.load(&server.notebook_url());
    page.wait_for("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'");
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)");
    assert_eq!(page.text("[data-mime-type='application/vnd.jupyter.error']"), "");

    let resizing = format!("getComputedStyle(document.querySelector({PROFILE:?})).resize");
    assert_eq!(page.evaluate(&resizing), "vertical");
    page.within(PROFILE, |profile| {
        profile.wait_for("document.querySelector('tr.row') != null");
        assert!(profile.text("#fit .verdict").starts_with("Yes"));
        profile.click("#findings [data-op]");
        profile.wait_for("document.querySelector('tr.chosen') != null");
        let chosen = profile.text("tr.chosen b");
        assert!(["addmm in 0", "tanh in 1"].contains(&&chosen[..]), "{chosen}");
        assert!(profile.text("#timeline .readout").contains(&chosen));
        assert!(profile.is_in_view("#timeline canvas"));
    });
    page.within(SWEEP, |sweep| {
        sweep.wait_for("document.querySelectorAll('#points tbody tr').length == 3");
        assert_eq!(sweep.texts("tr.unfit").len(), 1);
        assert_eq!(sweep.evaluate("document.querySelector('circle.front') != null"), true);
    });
}
