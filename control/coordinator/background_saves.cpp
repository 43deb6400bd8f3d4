#include "control/coordinator/background_saves.h"

#include <fcntl.h>

#include <filesystem>

#include "control/coordinator/rank_table.h"
#include "control/system.h"
#include "core/error.h"

namespace plait {

std::optional<std::string> folder_being_saved(const RankTable& table) {
  for (const RankState& state : table) {
    if (state.heartbeat.has_save()) {
      return std::filesystem::path(state.heartbeat.save().draft()).parent_path().string();
    }
  }
  return std::nullopt;
}

std::optional<std::string> folder_of_incomplete_save(const RankTable& table) {
  std::string checked_draft;
  for (const RankState& state : table) {
    if (!state.heartbeat.has_save() || state.heartbeat.save().draft() == checked_draft) continue;
    checked_draft = state.heartbeat.save().draft();
    const std::filesystem::path draft = checked_draft;
    // NFS remembers a name that has gone, until the folder is opened again.
    const Descriptor folder(open(draft.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    std::error_code unreadable;
    if (std::filesystem::exists(draft, unreadable)) return draft.parent_path().string();
  }
  return std::nullopt;
}

void report_lost_save(const RankTable& table, JobResult& job_result) {
  const std::optional<std::string> folder = folder_of_incomplete_save(table);
  if (!folder) return;
  if (!job_result.report.empty()) job_result.report += '\n';
  job_result.report +=
      text("{}{} was not completed; any earlier checkpoint there is intact", kLostSave, *folder);
  job_result.status = std::max(job_result.status, 1);
}

}  // namespace plait
