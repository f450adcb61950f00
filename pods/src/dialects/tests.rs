use super::*;
use crate::container::tests::container;

const GIB: u64 = 1 << 30;

/// Cards of 8 and 16 GiB, whose UUIDs are `<0>` and `<1>` in [`terms`].
fn cards() -> [Card; 2] {
    [0, 1].map(|index| Card { uuid: Uuid([index; 16]), total_bytes: (8 * GIB) << index })
}

fn terms(words: &str) -> Terms {
    let uuid = |byte: &str| format!("GPU-{}", byte.repeat(16));
    Terms::of(&container(&words.replace("<0>", &uuid("00")).replace("<1>", &uuid("01"))))
}

/// Each case's limits on the two cards. Zero is none.
#[track_caller]
fn check(cases: &[(&str, [u64; 2])]) {
    for (words, bytes) in cases {
        let terms = terms(words);
        assert_eq!(terms.fault, None, "{words}");
        assert_eq!(terms.on(&cards()), bytes.map(|bytes| (bytes > 0).then_some(bytes)), "{words}");
    }
}

#[test]
fn each_dialect_has_its_own_units() {
    check(&[
        ("@memwarden.io/gpu-memory=4G", [4 * GIB; 2]),
        ("@memwarden.io/gpu-memory.main=25%", [2 * GIB, 4 * GIB]),
        ("@gpu-memory=2000", [2000 * MIB; 2]),
        ("@gpu-fraction=0.125", [GIB, 2 * GIB]),
        ("@nvidia.com/container.main.gpu-memory.limit=4G", [4_000_000_000; 2]),
        ("@nvidia.com/container.main.gpu-memory.limit=1.5Gi", [1536 * MIB; 2]),
        ("@nvidia.com/container.main.gpu-memory.request=11e8", [1_100_000_000; 2]),
        ("@kai.scheduler/container.main.gpu-memory.portion.limit=0.5", [4 * GIB, 8 * GIB]),
        ("NVIDIA_GPU_MEMORY_LIMIT=4096", [4 * GIB; 2]),
        ("NVIDIA_GPU_MEMORY_LIMITS=4096", [4 * GIB; 2]),
        ("RUNAI_GPU_MEMORY_LIMIT=4000M", [4_000_000_000; 2]),
        ("RUNAI_GPU_MEMORY_LIMIT=0.5", [4 * GIB, 8 * GIB]),
        ("CUDA_DEVICE_MEMORY_LIMIT=2027m", [2027 * MIB; 2]),
        ("CUDA_DEVICE_MEMORY_LIMIT_0=0m", [0; 2]),
    ]);
}

#[test]
fn the_lowest_wins_on_each_card() {
    check(&[
        ("@memwarden.io/gpu-memory=3G @gpu-fraction=0.25", [2 * GIB, 3 * GIB]),
        ("@memwarden.io/gpu-memory=1G @memwarden.io/gpu-memory.main=2G", [GIB; 2]),
        ("@gpu-memory=1024 CUDA_DEVICE_MEMORY_LIMIT=9g RUNAI_GPU_MEMORY_LIMIT=9G", [GIB; 2]),
        ("@gpu-memory=2048 CUDA_DEVICE_MEMORY_LIMIT=1g CUDA_DISABLE_CONTROL=true", [GIB; 2]),
    ]);
}

#[test]
fn a_stated_limit_replaces_the_request() {
    let both = "@nvidia.com/container.main.gpu-memory.request=1Gi \
                @nvidia.com/container.main.gpu-memory.limit=2Gi";
    let portions = "@gpu-fraction=0.25 @kai.scheduler/container.main.gpu-memory.portion.limit=0.5";
    check(&[(both, [2 * GIB; 2]), (portions, [4 * GIB, 8 * GIB])]);
}

#[test]
fn another_containers_limit_is_not_read() {
    check(&[
        ("@memwarden.io/gpu-memory.side=x @memwarden.io/pinned-memory.side=x", [0; 2]),
        ("@nvidia.com/container.side.gpu-memory.limit=1Gi", [0; 2]),
        ("@gpu-memory=1024 @gpu-fraction-container-name=side", [0; 2]),
        ("@gpu-memory=1024 @gpu-fraction-container-name=main", [GIB; 2]),
    ]);
}

#[test]
fn hamis_numbers_follow_the_device_list() {
    let with = |list| {
        format!(
            "CUDA_DEVICE_MEMORY_LIMIT_0=1g CUDA_DEVICE_MEMORY_LIMIT_1=2g NVIDIA_VISIBLE_DEVICES={list}"
        )
    };
    check(&[
        (&with("<1>,<0>"), [2 * GIB, GIB]),
        (&with("1 CUDA_VISIBLE_DEVICES=0"), [0, GIB]),
        (&with("all"), [GIB, 2 * GIB]),
        (&with("void"), [2 * GIB; 2]),
    ]);
}

#[test]
fn a_pod_cannot_talk_its_way_past_hamis_record() {
    let record = "@hami.io/vgpu-devices-allocated=;<1>,NVIDIA,1024,0:;<1>,NVIDIA,2048,30:;";
    check(&[
        (&format!("{record} CUDA_DEVICE_MEMORY_LIMIT_0=1g NVIDIA_VISIBLE_DEVICES=<1>"), [0, GIB]),
        (&format!("{record} CUDA_DEVICE_MEMORY_LIMIT_0=0"), [0, 2 * GIB]),
        ("@hami.io/vgpu-devices-allocated=<0>[1-2],NVIDIA,1024,0:<1>,NVIDIA,0,0:;", [0; 2]),
    ]);
}

#[test]
fn pinned_memory_and_compute_limits_are_read() {
    let found = terms(
        "@memwarden.io/pinned-memory=2G @memwarden.io/pinned-memory.main=1G CUDA_DEVICE_SM_LIMIT=30",
    );
    assert_eq!((found.pinned_limit, found.wants_compute_limit), (Some(GIB), true));
    assert!(found.limits_anything() && !found.limits_gpus());
}

#[test]
fn a_fault_names_its_key_its_value_and_its_cause() {
    for (word, cause) in [
        ("@memwarden.io/gpu-memory=4096", "forgotten unit"),
        ("@memwarden.io/gpu-memory=", "expected a size"),
        ("@memwarden.io/gpu-mem=4G", "no such annotation"),
        ("@memwarden.io/exempt=true", "no such annotation"),
        ("@memwarden.io/pinned-memory=5%", "percentage"),
        ("@gpu-memory=2Gi", "whole number of MiB"),
        ("@gpu-memory=0", "above 0"),
        ("@gpu-fraction=50", "at most 1"),
        ("@gpu-fraction=NaN", "fraction"),
        ("@nvidia.com/container.main.gpu-memory.limit=512m", "under 1 MiB"),
        ("@nvidia.com/container.main.gpu-memory.limit=4GB", "Kubernetes quantity"),
        ("@hami.io/vgpu-devices-allocated=GPU-1", "UUID,type"),
        ("NVIDIA_GPU_MEMORY_LIMIT=-1", "MiB"),
        ("CUDA_DEVICE_MEMORY_LIMIT_0=abc", "expected a size"),
    ] {
        let found = terms(&format!("{word} NVIDIA_GPU_MEMORY_LIMITS=1024"));
        assert_eq!(found.on(&cards()), [Some(GIB); 2], "{word}");
        let (fault, (name, value)) =
            (found.fault.unwrap(), word.trim_start_matches('@').split_once('=').unwrap());
        assert!(
            fault.starts_with(&format!("{name}={value:?}: ")) && fault.contains(cause),
            "{fault}"
        );
    }
}

/// Values reach 256 KiB, which is all that Kubernetes allows a pod's annotations.
#[test]
fn fuzzed_values_give_a_usable_limit_or_a_short_fault() {
    let names = [
        GPU_MEMORY,
        "memwarden.io/gpu-memory.main",
        "memwarden.io/é\n.",
        "gpu-memory",
        "gpu-fraction",
        "nvidia.com/container.main.gpu-memory.limit",
        "RUNAI_GPU_MEMORY_LIMIT",
        "CUDA_DEVICE_MEMORY_LIMIT_1",
        HAMI_PLACEMENT,
    ];
    let pieces: Vec<_> =
        "0|1|9|4096|18446744073709551615|.|-|+|e|E|m|G|Gi|%|0x|inf| |\n|\0|,|:|;|é|\u{1b}"
            .split('|')
            .collect();
    let (mut random, mut limits) = (fastrand::Rng::with_seed(5), 0);
    for round in 0..10_000 {
        let name = names[round % names.len()];
        let mut value: String =
            (0..random.usize(..5)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        if round % 1000 == 0 {
            value = value.repeat((256 << 10) / value.len().max(1));
        }
        let mut container = container("");
        container.annotations.insert(name.into(), value.clone());
        container.environment.insert(name.into(), value.clone());
        let terms = Terms::of(&container);
        assert!(terms.on(&cards()).iter().flatten().all(|bytes| *bytes >= MIB), "{name}={value:?}");
        limits += usize::from(terms.limits_gpus());
        if let Some(fault) = &terms.fault {
            assert!(fault.len() < 2048 && !fault.contains(char::is_control), "{fault}");
        } else {
            // Only HAMi has a way to write "no limit".
            let is_hamis = name == HAMI_PLACEMENT || name.starts_with("CUDA_");
            assert!(terms.limits_gpus() || is_hamis, "{name}={value:?}");
        }
    }
    assert!(limits > 50, "only {limits} values were limits");
}
