#include "transport/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "core/error.h"

namespace plait {
namespace {

constexpr size_t kMostDescriptors = 2;

/// A message of one byte, with room for descriptors.
struct Envelope {
  Envelope() = default;
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  char byte = 0;
  iovec body{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(kMostDescriptors * sizeof(int))] = {};
  msghdr message{
      .msg_iov = &body, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

}  // namespace

Descriptor Segment::create(size_t bytes) {
  const std::string action = text("reserve {} bytes of shared memory", bytes);
  Descriptor memory(checked(memfd_create("plait", MFD_CLOEXEC), action));
  checked(TEMP_FAILURE_RETRY(fallocate(memory.get(), 0, 0, bytes)), action);
  return memory;
}

Segment::Segment(const Descriptor& memory) {
  struct stat about {};
  checked(fstat(memory.get(), &about), "map shared memory");
  void* start = mmap(nullptr, about.st_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                     memory.get(), 0);
  checked(start == MAP_FAILED ? -1 : 0, "map shared memory");
  madvise(start, about.st_size, MADV_DONTFORK);
  bytes_ = {static_cast<std::byte*>(start), static_cast<size_t>(about.st_size)};
}

Segment::~Segment() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

bool send_descriptors(const Descriptor& socket, std::initializer_list<int> descriptors) {
  PLAIT_ASSERT(descriptors.size() <= kMostDescriptors);
  Envelope envelope;
  const size_t bytes = descriptors.size() * sizeof(int);
  envelope.message.msg_controllen = CMSG_SPACE(bytes);
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.message);
  *rights = {.cmsg_len = CMSG_LEN(bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(rights), descriptors.begin(), bytes);
  if (TEMP_FAILURE_RETRY(sendmsg(socket.get(), &envelope.message, MSG_NOSIGNAL)) > 0) return true;
  if (errno != EPIPE && errno != ECONNRESET) checked(-1, "hand over shared memory");
  return false;
}

std::optional<Descriptors> receive_descriptors(const Descriptor& socket) {
  Envelope envelope;
  const ssize_t size = recvmsg(socket.get(), &envelope.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
  Descriptors descriptors;
  if (size <= 0) return descriptors;
  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.message);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights) + at, sizeof number);
      descriptors.emplace_back(number);
    }
  }
  if ((envelope.message.msg_flags & MSG_CTRUNC) != 0) {
    fail("cannot receive shared memory: too many open files; raise `ulimit -n`");
  }
  return descriptors;
}

}  // namespace plait
