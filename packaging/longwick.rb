class Longwick < Formula
  desc "Server for GGUF models that keeps their prompts on disk"
  homepage "@URL@"
  version "@VERSION@"
  license "MIT"

  on_macos do
    depends_on arch: :arm64
    on_arm do
      url "@URL@/longwick-darwin-arm64-metal.tar.gz"
      sha256 "@longwick-darwin-arm64-metal.tar.gz@"
    end
  end

  on_linux do
    on_intel do
      url "@URL@/longwick-linux-x86_64-cpu.tar.gz"
      sha256 "@longwick-linux-x86_64-cpu.tar.gz@"
    end
    on_arm do
      url "@URL@/longwick-linux-arm64-cpu.tar.gz"
      sha256 "@longwick-linux-arm64-cpu.tar.gz@"
    end
  end

  def install
    bin.install "longwick"
    doc.install "THIRD-PARTY"
    generate_completions_from_executable(bin/"longwick", "completions")
    man1.mkpath
    system bin/"longwick", "manual", man1
  end

  def caveats
    "The service serves the installed models, so first run `longwick pull MODEL`."
  end

  service do
    run [opt_bin/"longwick", "serve"]
    keep_alive crashed: true
    log_path var/"log/longwick.log"
    error_log_path var/"log/longwick.log"
  end

  test do
    ENV["LONGWICK_HOME"] = testpath.to_s
    assert_match "smollm2-135m", shell_output("#{bin}/longwick list")
    (testpath/"bad.gguf").write "not a model"
    assert_match "cannot load bad.gguf", shell_output("#{bin}/longwick plan bad.gguf 2>&1", 1)
  end
end
