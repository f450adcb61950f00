//! `cargo xtask demo`: two tenants on one simulated GPU, under a real monitor.

use memwarden_tests::job::Job;
use memwarden_tests::puppet::Puppet;
use memwarden_tests::serve::Serve;
use memwarden_tests::{MIB, OUT_OF_MEMORY, memwarden, output, wait_until};

const STEP: u64 = 128 * MIB;

fn show_lines(job: &Job, word: &str) {
    wait_until("the notice arrives", || job.stderr().contains(word));
    job.stderr()
        .lines()
        .filter(|line| line.contains(word))
        .take(1)
        .for_each(|line| println!("   {line}"));
}

fn show_card(puppet: &mut Puppet) {
    let [free, total] = puppet.info();
    println!("   cuMemGetInfo: {} MiB free of {} MiB", free / MIB, total / MIB);
}

fn main() {
    let serve = Serve::start("");
    let (mut polite, mut rogue) =
        (Job::start("--name polite --gpu-memory 1G"), Job::start("--name rogue --gpu-memory 1G"));
    let gate = serve.status()["gate"].as_str().map(String::from).unwrap_or_default();
    println!(
        "Two tenants share a simulated 80 GiB GPU. Each has a limit of 1 GiB. The gate is `{gate}`."
    );
    polite.stderr().lines().for_each(|line| println!("   {line}"));

    println!("\n1. `polite` has the preload, and allocates 128 MiB at a time.");
    let mut first = polite.cuda();
    show_card(&mut first);
    let buffers: Vec<_> = std::iter::from_fn(|| first.alloc(STEP).ok()).collect();
    assert_eq!(first.alloc(STEP), Err(OUT_OF_MEMORY));
    println!("   allocation {} fails with CUDA_ERROR_OUT_OF_MEMORY", buffers.len() + 1);
    show_lines(&polite, "refused");
    first.free(buffers[0]);
    assert!(first.alloc(STEP).is_ok());
    println!("   it frees one buffer, and the next allocation succeeds");

    println!("\n2. `rogue` drops the preload, and does the same.");
    let mut second = rogue.rogue();
    assert_eq!(second.start_cuda(0), 0);
    show_card(&mut second);
    let mut attempt = || {
        std::thread::sleep(std::time::Duration::from_millis(50));
        second.tell(&format!("call cuMemAlloc_v2 @ {STEP}"));
        second.reply().map(|reply| reply[0])
    };
    if let Some(Some(error)) =
        std::iter::repeat_with(&mut attempt).find(|status| *status != Some(0))
    {
        println!("   the gate refuses it, and libcuda returns error {error}");
        show_lines(&rogue, "refused");
    } else {
        println!(
            "   the cross-check catches it, and it ends with status {}",
            rogue.wait_for(&second)
        );
        show_lines(&rogue, "breach");
    }

    println!("\n3. `polite` is unharmed.");
    first.free(buffers[1]);
    assert!(first.alloc(STEP / 2).is_ok());
    show_card(&mut first);

    println!("\n$ memwarden status\n{}", output(&mut memwarden("status")));
    println!("$ curl {}/metrics | grep -E 'gpu_memory_used|refusals|breaches'", serve.address);
    let is_shown = |line: &&str| {
        !line.starts_with('#')
            && ["gpu_memory_used", "refusals", "breaches"].iter().any(|word| line.contains(word))
    };
    serve.scrape().lines().filter(is_shown).for_each(|line| println!("{line}"));
}
