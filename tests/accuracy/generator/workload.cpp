#include "tests/accuracy/generator/workload.hpp"

#include <csignal>
#include <map>
#include <set>

namespace accuracy {
namespace {

using enum OperationKind;

// More than NCCL buffers, so such a send waits for its receiver.
constexpr uint64_t kLargeCount = 1'200'000;

enum class Creation { kEager, kLazy, kSplit };
enum class Recovery { kNone, kFromDeath, kFromNetworkError };
enum class Control { kNone, kPostedReceive, kPostedSend };

struct Shape {
  int tensor = 1;
  int pipeline = 1;
  int data = 1;
  int threads = 1;  // In each process.
  int servers = 0;  // Ranks of a second world, which gets the trainer's weights.
  int layers = 1;
  int microbatches = 1;
  int sync_period = 1;  // In iterations.
  uint64_t activations = 0;
  bool has_experts = false;
  bool is_sharded = false;
  bool posts_early = false;
  bool uses_graphs = false;
  bool has_side_streams = false;
  bool has_host_barrier = false;
  bool has_short_last_batch = false;
  bool destroys_groups = false;
  Creation creation = Creation::kEager;
  Recovery recovery = Recovery::kNone;
  Control control = Control::kNone;

  int trainers() const { return tensor * pipeline * data; }
};

void choose_layout(Shape& shape, Medium medium, Needs needs, Dice& dice) {
  const int most_gpus =
      medium == Medium::kReal ? dice.one_of<int>({3, 4, 4, 4, 4, 6}) : dice.one_of<int>({4, 8, 16, 32});
  const auto fits = [&] {
    const bool has_transfers = shape.pipeline > 1 || shape.has_experts;
    return shape.trainers() >= 2 && shape.trainers() <= most_gpus && (has_transfers || !needs.transfers);
  };
  do {
    shape.tensor = dice.one_of<int>({1, 1, 2, 2, 4, 8});
    shape.pipeline = dice.one_of<int>({1, 1, 1, 2, 3, 4});
    shape.data = dice.one_of<int>({1, 2, 3, 4, 4, 6, 8});
    shape.has_experts = shape.data > 1 && dice.percent(25);
  } while (!fits());
  if (dice.percent(12) && shape.trainers() + 2 <= std::max(most_gpus, 6)) shape.servers = 2;
  if (dice.percent(15) && shape.trainers() % 2 == 0 && shape.trainers() >= 4) shape.threads = 2;
}

Shape choose_shape(Medium medium, Needs needs, Dice& dice) {
  Shape shape;
  shape.layers = dice.between(1, medium == Medium::kReal ? 2 : 3);
  shape.has_side_streams = dice.percent(60);
  shape.activations = dice.one_of<uint64_t>({2048, 4096});
  if (!needs.no_recovery && !needs.transfers && dice.percent(9)) {
    shape.data = dice.between(3, medium == Medium::kReal ? 4 : 12);
    shape.recovery = dice.one_of<Recovery>({Recovery::kFromDeath, Recovery::kFromNetworkError});
    return shape;
  }
  choose_layout(shape, medium, needs, dice);
  if (shape.pipeline > 1) {
    shape.microbatches = 2;
    shape.posts_early = dice.percent(50);
    if (dice.percent(medium == Medium::kReal ? 15 : 50)) shape.activations = kLargeCount;
  }
  const bool is_static = shape.pipeline == 1 && !shape.has_experts;
  shape.uses_graphs = is_static && shape.threads == 1 && dice.percent(30);
  shape.is_sharded = shape.data > 1 && dice.percent(35);
  shape.sync_period = dice.one_of<int>({1, 1, 1, 2, 4});
  shape.has_host_barrier = !needs.no_host_barrier && shape.threads == 1 && dice.percent(15);
  shape.has_short_last_batch = !shape.uses_graphs && dice.percent(20);
  shape.destroys_groups = !shape.uses_graphs && dice.percent(50);
  shape.creation = dice.one_of<Creation>({Creation::kEager, Creation::kLazy, Creation::kLazy, Creation::kSplit});
  if (dice.percent(15)) shape.control = dice.one_of<Control>({Control::kPostedReceive, Control::kPostedSend});
  return shape;
}

std::vector<std::string> features_of(const Shape& shape) {
  const std::vector<std::pair<bool, std::string>> all = {
      {shape.data > 1, "data"},
      {shape.is_sharded, "sharded"},
      {shape.tensor > 1, "tensor"},
      {shape.pipeline > 1, "pipeline"},
      {shape.has_experts, "expert"},
      {shape.posts_early || shape.control != Control::kNone, "posted-early"},
      {shape.uses_graphs, "graphs"},
      {shape.threads > 1, "threads"},
      {shape.servers > 0, "worlds"},
      {shape.has_host_barrier, "gloo"},
      {shape.creation == Creation::kLazy, "lazy-groups"},
      {shape.creation == Creation::kSplit, "splits"},
      {shape.recovery != Recovery::kNone, "recovery"},
  };
  std::vector<std::string> features;
  for (const auto& [present, name] : all) {
    if (present) features.push_back(name);
  }
  return features;
}

std::vector<int> series(int first, int count, int stride = 1) {
  std::vector<int> numbers(count);
  for (int index = 0; index < count; ++index) numbers[index] = first + index * stride;
  return numbers;
}

// Writes one worker's program after another. Workers are numbered as in Megatron: tensor, then data, then pipeline.
class Writer {
 public:
  Writer(Plan& plan, const Shape& shape, Dice& dice) : plan_(plan), shape_(shape), dice_(dice) {}

  void write_all() {
    place_workers();
    if (shape_.recovery != Recovery::kNone) plan_recovery();
    for (me_ = 0; me_ < static_cast<int>(plan_.workers.size()); ++me_) {
      steps_ = &plan_.workers[me_].steps;
      world_ = plan_.workers[me_].world_group;
      joined_.clear();
      iteration_ = -1;
      join(world_);
      if (me_ < shape_.trainers()) {
        write_trainer();
      } else {
        write_server();
      }
    }
  }

 private:
  void place_workers() {
    const int gpus = shape_.trainers() + shape_.servers;
    plan_.gpus_per_host = plan_.is_real() ? gpus : dice_.one_of<int>({2, 4, 8, 8});
    plan_.host_count = (gpus + plan_.gpus_per_host - 1) / plan_.gpus_per_host;
    place_world(0, shape_.trainers(), shape_.threads);
    if (shape_.servers > 0) place_world(1, shape_.servers, 1);
  }

  void place_world(int world, int gpus, int threads) {
    const int first = static_cast<int>(plan_.workers.size());
    const int group = group_of(world == 0 ? "world" : "server", series(first, gpus), shape_.has_side_streams);
    for (int rank = 0; rank < gpus / threads; ++rank) {
      const std::vector<int> workers = series(first + rank * threads, threads);
      const int process = static_cast<int>(plan_.processes.size());
      plan_.processes.push_back({world, rank, gpus / threads, workers[0] / plan_.gpus_per_host, workers});
      for (const int worker : workers) plan_.workers.push_back({process, worker % plan_.gpus_per_host, group});
    }
  }

  void plan_recovery() {
    // The simulator counts towards an error in each communicator, so the second must be used less than the first.
    plan_.first_open_iteration = 5;
    plan_.iterations = 8;
    plan_.launcher_is_tolerant = true;
    plan_.groups[0].is_patient = true;
    casualty_ = dice_.below(shape_.data);
    plan_.truth.recovered_from = {casualty_};
  }

  int group_of(const std::string& name, const std::vector<int>& workers, bool has_own_stream) {
    const auto [known, is_new] = groups_.try_emplace({name, workers});
    if (is_new) known->second = plan_.add_group({name, workers, has_own_stream});
    return known->second;
  }

  int stage() const { return me_ / (shape_.tensor * shape_.data); }
  int stage_size() const { return shape_.tensor * shape_.data; }
  bool is_only_data_parallel() const { return shape_.data == shape_.trainers(); }

  int tensor_group() {
    return group_of("tensor", series(me_ - me_ % shape_.tensor, shape_.tensor), shape_.has_side_streams);
  }
  int across_data(const std::string& name) {
    const int first = stage() * stage_size() + me_ % shape_.tensor;
    return group_of(name, series(first, shape_.data, shape_.tensor), shape_.has_side_streams);
  }
  int data_group() { return is_only_data_parallel() ? world_ : across_data("data"); }
  int expert_group() { return across_data("expert"); }
  int pipeline_group() {
    return group_of("pipeline", series(me_ % stage_size(), shape_.pipeline, stage_size()), shape_.has_side_streams);
  }
  // PyTorch gives each pair a communicator and a stream of its own for transfers that are not batched.
  int link_to(int other_stage) {
    if (!shape_.posts_early) return pipeline_group();
    const int other = worker_at(other_stage);
    return group_of("link", {std::min(me_, other), std::max(me_, other)}, true);
  }
  int worker_at(int other_stage) const { return me_ + (other_stage - stage()) * stage_size(); }
  int bridge_group() {
    std::vector<int> workers = series(shape_.trainers(), shape_.servers);
    workers.insert(workers.begin(), 0);
    return group_of("weights", workers, false);
  }

  void add(Step step) {
    step.iteration = iteration_;
    steps_->push_back(std::move(step));
  }
  void launch(const std::string& kernel) {
    add({.action = Action::kLaunch, .label = kernel, .milliseconds = dice_.between(1, 3)});
  }
  void synchronize(const std::string& label) { add({Action::kSynchronize, label}); }
  void await(int group) { add({Action::kAwait, "wait for " + plan_.groups[group].name, group}); }

  void join(int group) {
    if (joined_.insert(group).second) add({Action::kJoin, "create " + plan_.groups[group].name, group});
  }

  void communicate(const std::string& label, int group, std::vector<Message> messages, bool is_async = false) {
    join(group);
    add({Action::kCommunicate, label, group, std::move(messages), is_async});
  }

  void transfer(const std::string& label, OperationKind kind, int other_stage) {
    const int group = link_to(other_stage);
    const int peer = plan_.groups[group].rank_of(worker_at(other_stage));
    communicate(label, group, {{kind, scaled(shape_.activations), peer}}, shape_.posts_early);
  }

  uint64_t scaled(uint64_t count) const {
    const bool is_short = shape_.has_short_last_batch && iteration_ == plan_.iterations - 1;
    return is_short ? count / 2 : count;
  }

  void create_subgroups() {
    std::vector<int> subgroups;
    if (shape_.tensor > 1) subgroups.push_back(tensor_group());
    if (shape_.data > 1 && !is_only_data_parallel()) subgroups.push_back(data_group());
    if (shape_.has_experts) subgroups.push_back(expert_group());
    if (shape_.pipeline > 1 && !shape_.posts_early) subgroups.push_back(pipeline_group());
    for (const int group : subgroups) {
      if (shape_.creation == Creation::kEager) join(group);
      if (shape_.creation != Creation::kSplit) continue;
      plan_.groups[group].parent = world_;
      joined_.insert(group);
      add({Action::kSplit, "create " + plan_.groups[group].name, group});
    }
  }

  // Each rank sends each other a different amount, which changes with every iteration.
  void exchange_tokens(const std::string& label) {
    const int group = expert_group();
    const int own_rank = plan_.groups[group].rank_of(me_);
    const auto tokens = [&](int from, int to) -> uint64_t { return 64 * (1 + (3 * from + 5 * to + iteration_) % 7); };
    std::vector<Message> messages;
    for (int peer = 0; peer < shape_.data; ++peer) {
      if (peer == own_rank) continue;
      messages.push_back({kSend, tokens(own_rank, peer), peer});
      messages.push_back({kReceive, tokens(peer, own_rank), peer});
    }
    communicate(label, group, messages);
  }

  void run_layers(const std::string& pass) {
    for (int layer = 0; layer < shape_.layers; ++layer) {
      if (shape_.is_sharded) communicate(pass + " gather", data_group(), {{kAllGather, 512ULL * (layer + 1)}});
      launch(pass + "_gemm");
      if (shape_.tensor > 1) communicate(pass + " reduce", tensor_group(), {{kAllReduce, scaled(1024)}});
    }
    if (!shape_.has_experts) return;
    exchange_tokens(pass + " dispatch");
    launch(pass + "_expert");
    exchange_tokens(pass + " combine");
  }

  // All microbatches go through in one direction, as in GPipe.
  void run_pass(const std::string& pass, int direction) {
    const auto exists = [&](int other_stage) { return other_stage >= 0 && other_stage < shape_.pipeline; };
    const int source = stage() - direction;
    const int target = stage() + direction;
    const int receives_ahead = shape_.posts_early ? 1 : 0;
    if (exists(source) && shape_.posts_early) transfer(pass + " receive", kReceive, source);
    for (int microbatch = 0; microbatch < shape_.microbatches; ++microbatch) {
      const bool has_more_to_post = microbatch + receives_ahead < shape_.microbatches;
      if (exists(source) && has_more_to_post) transfer(pass + " receive", kReceive, source);
      if (exists(source) && shape_.posts_early) await(link_to(source));
      run_layers(pass);
      if (exists(target)) transfer(pass + " send", kSend, target);
    }
    if (!exists(target) || !shape_.posts_early) return;
    for (int microbatch = 0; microbatch < shape_.microbatches; ++microbatch) await(link_to(target));
  }

  void reduce_gradients() {
    const int group = data_group();
    const bool overlaps = plan_.groups[group].has_own_stream;
    for (int bucket = 0; bucket < shape_.layers; ++bucket) {
      launch("weight_gradient");
      const Message gradients{shape_.is_sharded ? kReduceScatter : kAllReduce, 768ULL * (bucket + 1)};
      communicate("reduce gradients", group, {gradients}, overlaps);
    }
    for (int bucket = 0; overlaps && bucket < shape_.layers; ++bucket) await(group);
  }

  void forward_and_backward() {
    run_pass("forward", 1);
    run_pass("backward", -1);
    if (shape_.data > 1) reduce_gradients();
  }

  // The first iteration warms up, and the second captures.
  void compute() {
    if (!shape_.uses_graphs || iteration_ == 0) return forward_and_backward();
    if (iteration_ == 1) {
      synchronize("before capture");
      add({Action::kCapture, "capture"});
      steps_ = &plan_.workers[me_].graph;
      forward_and_backward();
      steps_ = &plan_.workers[me_].steps;
    }
    add({Action::kReplay, "replay"});
  }

  void train() {
    add({.action = Action::kPause, .label = "load batch", .milliseconds = dice_.between(1, 6)});
    compute();
    if (shape_.tensor > 1) communicate("gradient norm", tensor_group(), {{kAllReduce, 1}});
    if (shape_.has_experts) communicate("expert load", expert_group(), {{kAllReduce, 8}});
    communicate("average loss", world_, {{kAllReduce, 1}});
    launch("optimizer_step");
    if ((iteration_ + 1) % shape_.sync_period == 0) synchronize("read loss");
    if (shape_.servers > 0 && me_ == 0) communicate("push weights", bridge_group(), {{kBroadcast, 4096, 0}});
    if (shape_.has_host_barrier) add({Action::kHostBarrier, "host barrier", world_});
  }

  // The first and last ranks keep one transfer posted for the whole run, whose other half comes at the end.
  void use_control_channel(bool is_opening) {
    const int last = shape_.trainers() - 1;
    if (shape_.control == Control::kNone || (me_ != 0 && me_ != last)) return;
    const int group = group_of("control", {0, last}, true);
    plan_.groups[group].is_patient = true;
    const uint64_t count = shape_.control == Control::kPostedSend ? kLargeCount : 4;
    const bool sends = me_ == 0;
    const bool posts = sends == (shape_.control == Control::kPostedSend);
    const Message message{sends ? kSend : kReceive, count, sends ? 1 : 0};
    if (is_opening) {
      communicate("connect control", group, {{message.kind, 4, message.peer}});
      if (posts) communicate("post control", group, {message}, true);
    } else if (posts) {
      await(group);
    } else {
      communicate("answer control", group, {message});
    }
  }

  // False if this worker does not survive it.
  bool recover() {
    std::vector<int> survivors = plan_.groups[world_].workers;
    if (shape_.recovery == Recovery::kFromDeath) {
      std::erase(survivors, casualty_);
      if (me_ == casualty_) {
        add({.action = Action::kSignal, .label = "preempted", .number = SIGKILL});
        return false;
      }
    } else if (me_ == casualty_) {
      const int earlier = static_cast<int>(std::ranges::count(*steps_, Action::kCommunicate, &Step::action));
      plan_.sabotage.push_back({Sabotage::Kind::kRemoteError, me_, kNcclKernel, earlier + 1, world_});
    }
    communicate("heartbeat", world_, {{kAllReduce, 1}});
    add({.action = Action::kPause, .label = "await heartbeat", .milliseconds = plan_.is_real() ? 500 : 10'000});
    add({Action::kAbort, "give up group", world_});
    synchronize("drain");
    world_ = group_of("survivors", survivors, shape_.has_side_streams);
    plan_.workers[me_].world_group = world_;
    join(world_);
    return true;
  }

  void write_trainer() {
    create_subgroups();
    communicate("share weights", world_, {{kBroadcast, 4096, 0}});
    use_control_channel(true);
    for (iteration_ = 0; iteration_ < plan_.iterations; ++iteration_) {
      const bool recovers_now = shape_.recovery != Recovery::kNone && iteration_ == plan_.first_open_iteration - 1;
      if (recovers_now && !recover()) return;
      train();
    }
    use_control_channel(false);
    finish();
  }

  void write_server() {
    for (iteration_ = 0; iteration_ < plan_.iterations; ++iteration_) {
      add({.action = Action::kPause, .label = "take request", .milliseconds = dice_.between(1, 6)});
      launch("decode_gemm");
      communicate("decode reduce", world_, {{kAllReduce, 256}});
      launch("sample_token");
      synchronize("read token");
      communicate("pull weights", bridge_group(), {{kBroadcast, 4096, 0}});
    }
    finish();
  }

  void finish() {
    communicate("last barrier", world_, {{kAllReduce, 1}});
    synchronize("finish");
    if (!shape_.destroys_groups) return;
    for (const int group : joined_) add({Action::kDestroy, "destroy groups", group});
  }

  Plan& plan_;
  const Shape& shape_;
  Dice& dice_;
  std::map<std::pair<std::string, std::vector<int>>, int> groups_;
  int casualty_ = -1;

  // Of the worker that is being written.
  int me_ = 0;
  int world_ = 0;
  int iteration_ = 0;
  Steps* steps_ = nullptr;
  std::set<int> joined_;
};

}  // namespace

Plan make_workload(Medium medium, Needs needs, Dice& dice) {
  const Shape shape = choose_shape(medium, needs, dice);
  Plan plan{.medium = medium, .features = features_of(shape)};
  plan.iterations = dice.between(4, medium == Medium::kReal ? 6 : 9);
  plan.has_watchdog = dice.percent(75);
  plan.polls_streams = dice.percent(12);
  plan.connects_lazily = dice.percent(70);
  plan.launcher_is_tolerant = dice.percent(20);
  plan.is_under_run = dice.percent(50);
  Writer(plan, shape, dice).write_all();
  plan.notices_lost_peers = plan.host_count > 1 && dice.percent(50);
  return plan;
}

}  // namespace accuracy
